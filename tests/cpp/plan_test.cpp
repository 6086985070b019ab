// Plans for tensors and devices that no test can allocate.
#include "narrowcast/plan/plan.hpp"

#include <gtest/gtest.h>

#include "api/geometry.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/plan/instances.hpp"
#include "support/made_up.hpp"

namespace narrowcast {
namespace {

using problem::Prologue;
using support::kH100;
using support::kMi300;

plan::QuantizePlan plan_for(const Dims& shape, const Scheme& scheme, const DeviceFacts& facts,
                            problem::Source x = {}) {
  const api::Geometry geometry(shape, scheme);
  x.values.row_bytes = 2 * shape.back();
  x.rows = geometry.rows;
  x.columns = geometry.columns;
  x.dtype = x.weight.dtype = DType::bf16;
  const problem::Quantize problem{.scheme = scheme,
                                  .x = x,
                                  .blocks = geometry.blocks,
                                  .scale_grid = geometry.scale_grid,
                                  .codes = {nullptr, formats::code_bytes(scheme.format, geometry.columns)}};
  return plan::make(problem, nullptr, facts, {});
}

TEST(Plan, PresetsGetTunedKernelsInWholeWaves) {
  for (const DeviceFacts& facts : {kH100, kMi300}) {
    for (const presets::Named& preset : presets::all_with_zero_points()) {
      for (const Dims& shape : {Dims{1, 128}, Dims{32, 1536}, Dims{128, 7168}, Dims{163840, 8192}}) {
        const plan::QuantizePlan plan = plan_for(shape, preset.scheme, facts);
        const auto& last = plan.steps().back();
        EXPECT_FALSE(plan::kInstances[last.instance].general()) << preset.name;
        EXPECT_EQ(last.threads % facts.wave_size, 0U) << preset.name;
      }
    }
  }
}

TEST(Plan, UsualOptionsGetKernelsOfTheirOwnAtEverySize) {
  using kernels::Input;
  for (const Scheme& scheme : {presets::fp8_token, presets::fp8_group128}) {
    for (const int rows : {1, 2, 1024}) {
      const auto input = [&](int columns, const problem::Source& x) {
        return plan::kInstances[plan_for({rows, columns}, scheme, kH100, x).steps().back().instance].input;
      };
      EXPECT_EQ(input(4096, {.prologue = Prologue::norm}), Input::norm);
      EXPECT_EQ(input(4096, {.prologue = Prologue::norm, .adds_residual = true}), Input::norm_with_residual);
      EXPECT_EQ(input(4096, {.prologue = Prologue::gate, .activation = Activation::silu}), Input::silu);
      EXPECT_EQ(input(4096, {.prologue = Prologue::gate, .activation = Activation::gelu}), Input::gated);
      EXPECT_EQ(input(3420, {.prologue = Prologue::norm}), Input::by_fours);
      EXPECT_EQ(input(3421, {.prologue = Prologue::norm}), Input::ragged);
    }
  }
}

TEST(Plan, ANormsRowHasSeveralBlocksOnlyIfNoneOfThemChangesItsInput) {
  const auto blocks = [](int rows, problem::Source x) {
    x.prologue = Prologue::norm;
    return plan_for({rows, 8192}, presets::fp8_token, kH100, x).steps().back().args.grid.blocks;
  };
  EXPECT_EQ(blocks(2, {}), 8U);
  EXPECT_EQ(blocks(128, {}), 128U);
  EXPECT_EQ(blocks(2, {.adds_residual = true}), 2U);
  EXPECT_EQ(blocks(2, {.keeps_y = true}), 2U);
}

TEST(Plan, TheFirstPassGrowsWithTheDevice) {
  const auto blocks = [](const DeviceFacts& facts) {
    return plan_for({16384, 4096}, presets::fp8_tensor, facts).steps().front().args.grid.blocks;
  };
  EXPECT_GT(blocks(kMi300), blocks(kH100));
}

TEST(Plan, NoLaunchHas2To32Threads) {
  const plan::QuantizePlan plan = plan_for({INT32_MAX, 32}, presets::fp8_group128, kMi300);
  const auto& step = plan.steps().back();
  EXPECT_GT(step.args.grid.blocks * step.threads, uint64_t{UINT32_MAX});
  EXPECT_LE(plan::blocks_per_launch(step.threads, {}) * step.threads, uint64_t{UINT32_MAX});
}

TEST(IndexDivisor, IsExactAtTheLargestSizes) {
  for (const uint32_t divisor : {1U, 2U, 3U, 171U, 4096U, (1U << 28) - 1, 1U << 28}) {
    const uint64_t last = std::min<uint64_t>(INT32_MAX, (uint64_t{1} << 35) / divisor);
    for (const uint64_t quotient : {uint64_t{0}, uint64_t{1}, last}) {
      for (const uint32_t remainder : {0U, divisor / 2, divisor - 1}) {
        const auto result = formats::IndexDivisor(divisor).divide(quotient * divisor + remainder);
        EXPECT_EQ(result.quotient, quotient);
        EXPECT_EQ(result.remainder, remainder);
      }
    }
  }
}

}  // namespace
}  // namespace narrowcast
