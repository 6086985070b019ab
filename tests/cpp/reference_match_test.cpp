// The kernels give the reference's bytes. The Python tests hold the reference to independent oracles.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scale_grid.hpp"
#include "narrowcast/plan/instances.hpp"
#include "tests/cpp/harness.hpp"
#include "tests/cpp/random_cases.hpp"

namespace narrowcast::test {
namespace {

using kernels::Family;
using kernels::Instance;

constexpr Device kCpu = Device::cpu();
constexpr auto kFormats = plan::make_table<Format>([](auto add) {
  for (int index = 0; index < formats::kFormatCount; ++index) add(static_cast<Format>(index));
});

Values every_16_bit_value(DType dtype) {
  Values values{dtype};
  for (uint32_t bits = 0; bits < 65536; ++bits)
    values.bytes.insert(values.bytes.end(), {static_cast<uint8_t>(bits), static_cast<uint8_t>(bits >> 8)});
  return values;
}

// The midpoints between the format's values, with their fp32 neighbours.
std::vector<float> near_ties(Format format) {
  std::vector<float> values;
  for (uint32_t code = 0; code < 1U << formats::code_bits(format); ++code) {
    if (std::isfinite(formats::decode(format, code))) values.push_back(formats::decode(format, code));
  }
  std::ranges::sort(values);
  std::vector<float> ties;
  for (size_t i = 1; i < values.size(); ++i) {
    const float middle = (values[i - 1] + values[i]) / 2;
    ties.insert(ties.end(), {std::nextafter(middle, -INFINITY), middle, std::nextafter(middle, INFINITY)});
  }
  return ties;
}

class MatchesReference : public OnDevice {
 protected:
  // Each device gets cases of its own. --gtest_random_seed gives others.
  static Random seeded(int index) {
    return Random((GTEST_FLAG_GET(random_seed) * 16U + device().index) * 100000U + index);
  }

  static ::testing::AssertionResult quantizes(const Case& call) {
    return same_bytes(run_quantize(device(), call), run_quantize(kCpu, call)) << " for " << call;
  }

  static ::testing::AssertionResult dequantizes(const Result& q, DType dtype, const Case& placed) {
    return same_bytes(run_dequantize(device(), q, dtype, placed), run_dequantize(kCpu, q, dtype, placed))
           << " for " << Case{q.scheme, q.shape, {dtype}};
  }

  static bool is_norm(const Instance& kernel) {
    return kernel.family == Family::normalized || kernel.family == Family::short_normalized;
  }

  // All but the values of a call that the kernel is meant for.
  static Case call_for(const Instance& kernel, Random& random, std::vector<size_t>& launched) {
    Case call{.scheme = {kernel.format, Block::tensor(), kernel.scale_format}, .shape = {3, 1040}};
    call.choices = {.general = kernel.general(),
                    .two_pass = true,
                    .whole_rows = kernel.family == Family::rows,
                    .width = kernel.width,
                    .packs = kernel.packs,
                    .launched = &launched};
    if (kernel.scale_format == ScaleFormat::e8m0) call.scheme.pow2 = Pow2::up;
    call.scheme.zero_point = kernel.output == kernels::Output::zero_points;
    if (call.scheme.zero_point && kernel.family == Family::partials) call.scheme.format = Format::int8;
    if (kernel.family == Family::given_scale) {
      call.scale = Values::of(DType::fp32, {0.01F});
      if (call.scheme.zero_point) call.zero_point = Values::of(DType::int32, {-3});
    }
    if (kernel.family == Family::rows || kernel.family == Family::row_slices) {
      call.scheme.block = Block::token();
      call.shape = {2, 2064};
    }
    if (kernel.family == Family::groups || kernel.family == Family::searched ||
        kernel.family == Family::dequantize) {
      call.scheme.block = Block::group(kernel.group != 0 ? kernel.group : 64);
    }
    // A gap after each row keeps the tensor from being taken as one long row.
    call.x_placement.gap = 16;
    if (kernel.flat) call.shape = {3120};
    const int past_packs = kernel.input == kernels::Input::by_fours ? 4 : 1;
    const bool ragged = with_any_options(kernel.input) == kernels::Input::ragged;
    if (ragged) call.shape = {9, 1040 + past_packs};
    if (is_norm(kernel)) call.scheme.block = kernel.group == 0 ? Block::token() : Block::group(kernel.group);
    if (kernel.input == kernels::Input::norm) call.shape = {3, random.pick({1040, 4112})};
    if (kernel.family == Family::short_normalized) call.shape = {37, 8 * random.between(1, 32)};
    if (kernel.family == Family::transposed) {
      call.scheme.block = random.pick({Block::token(), Block::group(32), Block::tile()});
      call.shape = {136, 144};
      call.transposed = true;
    }
    if (kernel.family == Family::searched) random.add_importance(call);
    if (kernel.input == kernels::Input::smoothed)
      call.channel_scale = random.values(random.pick({DType::fp32, DType::bf16}), call.shape.back(), false);
    if (kernel.output == kernels::Output::scattered) {
      random.add_slots(call);
      if (call.scheme.two_level()) call.global_scale = 0.01F;
    }
    if (kernel.family == Family::tiles) {
      call.scheme.block = Block::tile();
      call.shape = {130, ragged ? 264 + past_packs : 144};
    }
    return call;
  }

  static ::testing::AssertionResult exercise(const Instance& kernel, Random& random,
                                             std::vector<size_t>& launched) {
    Case call = call_for(kernel, random, launched);
    const bool norm = is_norm(kernel);
    const DType dtype = kernel.general() ? DType::bf16 : kernel.dtype;
    if (kernel.family == Family::dequantize)
      return dequantizes(random.quantized(call.scheme, call.shape), dtype, call);
    if (kernel.family == Family::copy_scales || kernel.family == Family::fnuz_codes) {
      const Result q = random.quantized(call.scheme, call.shape);
      return same_bytes(run_to_fnuz(device(), q, call), run_to_fnuz(kCpu, q));
    }
    const bool gated = gates(kernel.input);
    call.x = random.values(dtype, element_count(call.shape) * (gated ? 2 : 1), random.one_in(2));
    if (gated) call.gate = Activation::silu;
    if (norm) call.norm_weight = random.values(dtype, call.shape.back(), false);
    if (kernel.input == kernels::Input::norm_with_residual)
      call.residual = random.values(dtype, element_count(call.shape), false);
    if (gated || norm) {
      if (call.scheme.two_level()) call.global_scale = 0.01F;
      return quantizes_its_y(device(), call);
    }
    return quantizes(call);
  }
};

INSTANTIATE_TEST_SUITE_P(Devices, MatchesReference, ::testing::ValuesIn(gpus()), device_name);

TEST_P(MatchesReference, InEveryCompiledKernel) {
  DeviceFacts facts;
  require(gpu_facts(device().index, facts));
  for (size_t index = 0; index < plan::kInstances.size(); ++index) {
    Random random = seeded(static_cast<int>(index));
    std::vector<size_t> launched;
    for (int round = 0; round < 3; ++round) ASSERT_TRUE(exercise(plan::kInstances[index], random, launched));
    const bool compiled = !plan::kInstances[index].needs_fnuz() || facts.native_fp8 == Format::e4m3fnuz;
    ASSERT_EQ(std::ranges::count(launched, index) > 0, compiled) << "kernel " << index;
  }
}

// scripts/check_gpu runs this under compute-sanitizer, so it takes only the first kernel of each kind.
TEST_P(MatchesReference, SampleOfQuantizers) {
  std::set<std::tuple<Family, bool, kernels::Input, kernels::Output>> kinds;
  for (size_t index = 0; index < plan::kInstances.size(); ++index) {
    const Instance& kernel = plan::kInstances[index];
    if (!kinds.emplace(kernel.family, kernel.general(), kernel.input, kernel.output).second) continue;
    Random random = seeded(static_cast<int>(index));
    std::vector<size_t> launched;
    // A call is partly random, so it may get another kernel.
    for (int round = 0; round < 3 && std::ranges::count(launched, index) == 0; ++round)
      EXPECT_TRUE(exercise(kernel, random, launched));
    EXPECT_THAT(launched, ::testing::Contains(index));
  }
}

TEST_P(MatchesReference, CastingEvery16BitValue) {
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    for (const Format format : kFormats) {
      const Case call{{.format = format}, {65536}, every_16_bit_value(dtype)};
      EXPECT_TRUE(same_bytes(run_cast(device(), call, true), run_cast(kCpu, call, true))) << call;
      if (!formats::has_nan(format)) continue;
      EXPECT_TRUE(same_bytes(run_cast(device(), call, false), run_cast(kCpu, call, false))) << call;
    }
  }
}

// Each bf16 value is once the amax of a block, which covers the subnormal scales and the largest.
TEST_P(MatchesReference, ForEveryAmax) {
  constexpr int64_t kBlocks = 32768;
  Values x{DType::bf16, Bytes(kBlocks * 32)};
  const Values all = every_16_bit_value(DType::bf16);
  for (int64_t block = 0; block < kBlocks; ++block) {
    const int64_t first = std::max<int64_t>(block - 15, 0);
    std::copy(all.bytes.begin() + 2 * first, all.bytes.begin() + 2 * (block + 1),
              x.bytes.begin() + 32 * block);
  }
  for (const Scheme& scheme : {presets::fp8_token, presets::int8_token, presets::mxfp8}) {
    EXPECT_TRUE(quantizes({scheme, {kBlocks, 16}, x}));
  }
  EXPECT_TRUE(
      quantizes({.scheme = presets::nvfp4, .shape = {kBlocks, 16}, .x = x, .global_scale = 0x1.3p-126F}));
}

TEST_P(MatchesReference, BesideEveryTie) {
  Random random = seeded(0);
  for (const Format format : kFormats) {
    for (int round = 0; round < 24; ++round) {
      const float scale = round == 0 ? 1
                                     : std::ldexp(static_cast<float>(random.between(1 << 23, (1 << 24) - 1)),
                                                  static_cast<int>(random.between(-110, 85)));
      std::vector<float> values = near_ties(format);
      for (float& value : values) value *= scale;
      ASSERT_TRUE(quantizes({.scheme = {.format = format},
                             .shape = {std::ssize(values)},
                             .x = Values::of(DType::fp32, values),
                             .scale_value = scale}));
    }
  }
}

TEST_P(MatchesReference, OnRowsOfEveryPhaseAndEnd) {
  Random random = seeded(0);
  for (const int64_t k : {249, 257, 263, 271, 519, 1027, 33001}) {
    for (const Scheme& scheme : {presets::fp8_token, presets::int8_group128}) {
      Case call{scheme, {k > 2000 ? 2 : 8, k}};
      call.x = random.values(DType::bf16, element_count(call.shape), random.one_in(2));
      call.code_placement = {random.between(0, 7), 2 * random.between(0, 1)};
      ASSERT_TRUE(quantizes(call));
    }
  }
}

TEST_P(MatchesReference, QuantizingRandomCalls) {
  for (int index = 0; index < 1500; ++index)
    ASSERT_TRUE(quantizes(seeded(index).call())) << ", case " << index;
}

TEST_P(MatchesReference, SearchingRandomCalls) {
  for (int index = 0; index < 400; ++index) {
    Random random = seeded(index);
    Case call = random.call();
    const bool given =
        call.scale.dtype != DType::none || (call.amax.dtype != DType::none && !call.scheme.two_level());
    if (call.scheme.block.rows != 1 || given || element_count(call.shape) > 5000) continue;
    random.add_importance(call);
    ASSERT_TRUE(quantizes(call)) << ", case " << index;
  }
}

TEST_P(MatchesReference, ScatteringRandomCalls) {
  for (int index = 0; index < 600; ++index) {
    Random random = seeded(index);
    Case call = random.call();
    const bool is_static = call.scale.dtype != DType::none || call.scale_value;
    if (call.shape.rank() == 1 || call.scheme.block == Block::tile() ||
        is_static != (call.scheme.block == Block::tensor()) ||
        (call.scheme.two_level() && !call.global_scale))
      continue;
    random.add_slots(call);
    ASSERT_TRUE(quantizes(call)) << ", case " << index;
  }
}

TEST_P(MatchesReference, OnTransposedMatrices) {
  for (int index = 0; index < 300; ++index) {
    Random random = seeded(index);
    Case call = random.call();
    if (index % 2 == 0) {
      // Most random calls miss the tuned kernel.
      const std::span<const presets::Named> named = presets::all_with_zero_points();
      call = {named[index / 2 % named.size()].scheme, {8 * random.between(1, 20), 8 * random.between(1, 36)}};
      if (call.scheme.block == Block::token() && random.one_in(2))
        call.shape = {24, random.pick({2184, 4096, 8328})};
      if (call.scheme.block == Block::tensor() && random.one_in(2)) call.scale_value = 0.02F;
      call.x =
          random.values(random.pick({DType::bf16, DType::fp16}), element_count(call.shape), random.one_in(2));
    }
    if (call.shape.rank() != 2 || call.x_scale) continue;
    const Result expected = run_quantize(kCpu, call);
    call.transposed = true;
    ASSERT_TRUE(same_bytes(run_quantize(kCpu, call), expected)) << " for " << call;
    ASSERT_TRUE(same_bytes(run_quantize(device(), call), expected)) << " for " << call << ", case " << index;
  }
}

TEST_P(MatchesReference, MeasuringRandomCalls) {
  for (int index = 0; index < 200; ++index) {
    const Case call = seeded(index).call();
    if (call.x_scale) continue;
    ASSERT_TRUE(same_bytes(run_amax(device(), call), run_amax(kCpu, call))) << call << ", case " << index;
  }
}

TEST_P(MatchesReference, DequantizingRandomBytes) {
  for (int index = 0; index < 500; ++index) {
    Random random = seeded(index);
    const Case call = random.call();
    Result q = random.quantized(call.scheme, call.shape);
    if (!call.scheme.zero_point && !formats::is_tiled(call.scheme.scale_layout) && random.one_in(6)) {
      q.offset = random.values(random.pick({DType::fp32, DType::fp16}), std::ssize(q.scales()), true);
    }
    ASSERT_TRUE(dequantizes(q, random.pick({DType::fp32, DType::fp16, DType::bf16}), call))
        << ", case " << index;
  }
}

TEST_P(MatchesReference, RewritingRandomBytes) {
  for (int index = 0; index < 150; ++index) {
    Random random = seeded(index);
    const Case call = random.call();
    const Result q = random.quantized(call.scheme, call.shape);
    const auto layout =
        static_cast<ScaleLayout>(random.between(0, call.scheme.scale_format >= ScaleFormat::e4m3 ? 5 : 2));
    ASSERT_TRUE(same_bytes(run_with_layout(device(), q, layout, call), run_with_layout(kCpu, q, layout)))
        << call;
    if (call.scheme.format != Format::e4m3) continue;
    ASSERT_TRUE(same_bytes(run_to_fnuz(device(), q, call), run_to_fnuz(kCpu, q))) << call;
  }
}

}  // namespace
}  // namespace narrowcast::test
