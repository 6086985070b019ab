// The mma family's plans, and what only it has: a ring that wraps, splits through the workspace, and the
// warning for products that it cannot take.
#include <gmock/gmock.h>

#include "api/copies.hpp"
#include "tests/cpp/planning.hpp"
#include "tests/cpp/products.hpp"

namespace narrowcast::test {
namespace {

using matmul::Candidate;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

DeviceFacts card(const char* architecture, int wave_size, size_t shared_kilobytes) {
  return {.architecture = architecture,
          .multiprocessors = 96,
          .wave_size = wave_size,
          .shared_bytes_per_multiprocessor = shared_kilobytes << 10};
}

std::vector<DeviceFacts> cards() {
  return {kA100,
          kMi300,
          card("sm_86", 32, 99),
          card("sm_121", 32, 99),
          card("gfx90a", 64, 64),
          card("gfx1100", 32, 64),
          card("gfx1201", 32, 64)};
}

TEST(MmaPlan, DecodeFillsTheCardAndPrefillTakesLargeTiles) {
  for (const DeviceFacts& facts : cards()) {
    for (MadeUpProduct product : usual_products()) {
      const LinearPlan decode = candidates_on(facts, product.problem()).front().plan;
      SCOPED_TRACE(facts.architecture + " " + std::string(name(product.w.format)) + " " + name(decode));
      EXPECT_EQ(decode.kernel, LinearPlan::Kernel::mma);
      EXPECT_LE(decode.tokens, 16);
      EXPECT_GE(product.n / decode.channels * decode.cluster, facts.multiprocessors * 2 / 5);
      product.m = 4096;
      const LinearPlan prefill = candidates_on(facts, product.problem()).front().plan;
      // NVIDIA's scaled loop keeps two sets of sums, and has no registers for more than 64 x 64.
      const bool has_two_sets =
          product.a && product.w.format != Format::int8 && facts.architecture.starts_with("sm_");
      EXPECT_GE(prefill.tokens * prefill.channels, 64 * (has_two_sets ? 64 : 128)) << name(prefill);
      EXPECT_EQ(prefill.cluster, 1);
    }
  }
}

TEST(MmaPlan, WorkspaceIsBoundedAndOnlySplitsNeedIt) {
  for (MadeUpProduct product : usual_products()) {
    product.gated = true;
    product.k = 1 << 16;
    for (product.m = 1; product.m < 10000; product.m *= 3) {
      for (const Candidate& each : candidates_on(kA100, product.problem())) {
        EXPECT_EQ(each.workspace > 0, each.plan.cluster > 1);
        EXPECT_LE(each.workspace, size_t{32} << 20);
      }
    }
  }
}

TEST(MmaPlan, ALargeProductOnTheGeneralKernelHasAReason) {
  const auto why = [](const MadeUpProduct& product, const DeviceFacts& facts = kA100,
                      matmul::FamilySet disabled = {}) {
    const matmul::FamilySet usable = matmul::usable_families(facts, disabled);
    EXPECT_EQ(matmul::candidates(product.problem(), facts, usable).front().family->name, "general");
    return matmul::why_general(product.problem(), facts, usable);
  };
  using namespace presets;
  EXPECT_THAT(why({.w = mxfp4, .prepacked = false}), HasSubstr("pass it through prepack"));
  EXPECT_THAT(why({.w = {Format::int4, Block::group(16)}}), HasSubstr("groups of 32"));
  EXPECT_THAT(why({.a = fp8_token, .w = fp8_token, .m = 2, .k = 4100}), HasSubstr("pad K"));
  EXPECT_THAT(why({.a = fp8_token, .w = {Format::e5m2}}), HasSubstr("different formats"));
  EXPECT_THAT(why({.w = mxfp4, .m = 1 << 14, .out_dtype = DType::int8}), HasSubstr("8-bit output"));
  EXPECT_THAT(why({.w = mxfp4}, card("gfx1030", 32, 64)), HasSubstr("gfx1030 has no matrix instructions"));
  EXPECT_THAT(why({.w = mxfp4, .n = 256, .prepacked = false}), IsEmpty());
  matmul::FamilySet disabled;
  require(matmul::parse_disabled("mma", disabled));
  EXPECT_THAT(why({.w = mxfp4}, kA100, disabled), IsEmpty());
}

class Mma : public OnDevice {
 protected:
  Random random{GTEST_FLAG_GET(random_seed) * 16U + device().index};

  Side values(int64_t m, int64_t k) {
    const DType dtype = random.pick({DType::bf16, DType::fp16});
    return {{{}, {m, k}, small_integers(random, dtype, m * k).bytes}, dtype};
  }

  static bool is_off() {
    DeviceFacts facts;
    std::vector<std::string_view> names;
    require(gpu_facts(device().index, facts));
    require(matmul_families(facts, names));
    return std::ranges::count(names, "mma") == 0;
  }
};

TEST_P(Mma, TheRingWrapsAndSplitsEndAnywhere) {
  const Scheme zero_points{.format = Format::int8, .block = Block::group(128), .zero_point = true};
  const Scheme awq{.format = Format::int4,
                   .block = Block::group(32 << random.between(0, 3)),
                   .scale_format = ScaleFormat::fp16,
                   .zero_point = true};
  const std::vector<std::pair<std::optional<Scheme>, Scheme>> pairs{
      {presets::int8_token, presets::int8_token},
      {zero_points, zero_points},
      {presets::fp8_group128, presets::fp8_block128},
      {{}, awq},
      {{}, presets::nvfp4},
      {{}, presets::mxfp8}};
  for (const auto& [a, w] : pairs) {
    const int64_t m = random.between(1, 8);
    const int64_t k = 2064 + 16 * random.between(0, 31);
    Product product{a ? small_integers(random, *a, {m, k}) : values(m, k),
                    small_integers(random, w, {random.between(1, 16), k})};
    product.w.prepacked = !a;
    add_random_epilogue(random, product);
    const std::vector<float> expected = PlacedProduct(Device::cpu(), product).run();
    const PlacedProduct placed(device(), product);
    int splits = 0;
    for (const LinearPlan& plan : placed.survey().plans) {
      // Each split of a large tile would take as long to simulate as the whole.
      if (plan.kernel != LinearPlan::Kernel::mma ||
          (is_simulated(device()) && plan.cluster > 1 && plan.tokens > 16))
        continue;
      splits += plan.cluster > 1 ? 1 : 0;
      EXPECT_TRUE(close_to(placed.run(plan), expected)) << name(plan) << ": " << product;
    }
    EXPECT_TRUE(splits > 0 || is_off()) << product;
  }
}

TEST_P(Mma, WithoutWorkspaceNoPlanSplitsK) {
  Placer placer(device());
  const Side x = Side::of(presets::int8_token, {2, 4096}, kOnes);
  const Factor a = placer.place(x);
  const Rows out(device(), DType::fp32, {2, 2}, {});
  const Buffer workspace(device(), fastest_linear_workspace_size(device(), a, a));
  const auto splits = [&](const Context& context) {
    LinearSurvey survey;
    require(survey_linear(context, a, a, nullptr, out.view(), {}, survey));
    require(linear(context, a, a, out.view()));
    EXPECT_THAT(floats_of(DType::fp32, out.read()), ::testing::Each(4096));
    return std::ranges::count_if(survey.plans, [](const LinearPlan& plan) {
      return plan.kernel == LinearPlan::Kernel::mma && plan.cluster > 1;
    });
  };
  EXPECT_EQ(linear_workspace_size(a, a), 0);
  EXPECT_EQ(splits({.device = device()}), 0);
  EXPECT_EQ(splits({.device = device(), .workspace = workspace.span()}) > 0, workspace.size() > 0);
  EXPECT_TRUE(workspace.size() > 0 || !is_simulated(device()));
}

TEST_P(Mma, ExpandingAWeightGivesItsValues) {
  const Scheme awq{.format = Format::int4, .block = Block::group(32), .zero_point = true};
  for (const Scheme& scheme : {awq, presets::nvfp4, presets::mxfp4, presets::int8_token,
                               presets::fp8_block128, presets::hif8_token}) {
    const int64_t n = random.between(129, 200);
    const int64_t k = 8 * random.between(1, 50);
    const DType dtype = random.pick({DType::bf16, DType::fp16});
    Side w = small_integers(random, scheme, {n, k});
    w.prepacked = true;
    Placer placer(device());
    const Rows out(device(), dtype, {n - 64, k}, {});
    require(api::expand({.device = device()}, placer.place(w), 64, out.view()));
    const std::vector<float> all_rows = floats_of(dtype, run_dequantize(Device::cpu(), w.q, dtype));
    EXPECT_TRUE(close_to(floats_of(dtype, out.read()), {all_rows.begin() + 64 * k, all_rows.end()}))
        << Product{w, w};
  }
}

INSTANTIATE_TEST_SUITE_P(, Mma, ::testing::ValuesIn(gpus()), device_name);

}  // namespace
}  // namespace narrowcast::test
