// The sm90 family's choices and launches, which need no GPU.
#include <gmock/gmock.h>

#include "matmul/sm90/arguments.hpp"
#include "matmul/sm90/family.hpp"
#include "tests/cpp/planning.hpp"
#include "tests/cpp/random_cases.hpp"

namespace narrowcast::test {
namespace {

namespace sm90 = matmul::sm90;
using Kernel = LinearPlan::Kernel;
using matmul::Candidate;

LinearPlan chosen(const MadeUpProduct& product) {
  return candidates_on(kH100, product.problem()).front().plan;
}

// The rules of cuTensorMapEncodeTiled.
void expect_legal(const sm90::TensorMapSpec& map) {
  if (map.address == 0) return;
  const uint32_t box_bytes = map.box_width * (map.words ? 4 : 1);
  EXPECT_EQ((map.address | map.strides[0] | map.strides[1] | box_bytes) % 16, 0U);
  EXPECT_THAT(map.sizes, ::testing::Each(::testing::AllOf(::testing::Gt(0U), ::testing::Lt(1ULL << 32))));
  EXPECT_TRUE(map.box_rows >= 1 && map.box_rows <= 256 && map.box_width >= 1 && map.box_width <= 256);
  EXPECT_TRUE(map.words || box_bytes <= 128);
}

TEST(Sm90Plan, DecodeSplitsKAndPrefillIsPersistent) {
  for (MadeUpProduct product : usual_products()) {
    const LinearPlan decode = chosen(product);
    EXPECT_EQ(decode.kernel, Kernel::narrow) << name(decode);
    EXPECT_EQ(decode.tokens, 16) << name(decode);
    EXPECT_GE(product.n / decode.channels * decode.cluster, kH100.multiprocessors * 3 / 4) << name(decode);
    product.m = 4096;
    const LinearPlan prefill = chosen(product);
    EXPECT_EQ(prefill.kernel, Kernel::wide) << name(prefill);
    EXPECT_EQ(prefill.tokens, 256) << name(prefill);
  }
}

TEST(Sm90Plan, ExpertsSplitKOnlyWhereTilesAreTooFewToFillTheCard) {
  for (MadeUpProduct product : usual_products()) {
    const auto plan_for = [&](int64_t rows, int64_t n, int64_t k) {
      product.grouped = true;
      product.batches = 256;
      product.m = rows;
      product.n = n;
      product.k = k;
      return name(chosen(product));
    };
    EXPECT_THAT(plan_for(8, 512, 7168), ::testing::MatchesRegex("narrow:32x128:[2-8]"));
    EXPECT_EQ(plan_for(128, 7168, 256), "narrow:32x128:1");
    EXPECT_EQ(plan_for(65536, 7168, 256), "wide:128x256:1");
  }
}

TEST(Sm90Plan, ABatchInvariantProductTakesTheTileThatWaitsLeast) {
  const auto plan_for = [](MadeUpProduct product) {
    product.batch_invariant = true;
    const LinearPlan plan = chosen(product);
    return std::pair(plan.tokens, plan.channels);
  };
  EXPECT_EQ(plan_for({.w = presets::int4_group128, .m = 1, .n = 14336}), std::pair(32, 64));
  EXPECT_EQ(plan_for({.a = presets::fp8_token, .w = presets::int4_group128, .m = 128}), std::pair(64, 64));
}

TEST(Sm90Plan, RowsThatTmaCannotLoadGoToTheGeneralKernel) {
  for (MadeUpProduct product : usual_products()) {
    product.m = 2;
    product.k = 4100;
    EXPECT_EQ(chosen(product).kernel, Kernel::portable);
  }
}

TEST(Sm90Plan, AnOutputThatTmaCannotStoreKeepsToSplitK) {
  EXPECT_EQ(chosen({.a = presets::fp8_token, .w = presets::fp8_token, .m = 4096, .n = 4099}).kernel,
            Kernel::narrow);
}

TEST(Sm90Plan, Int8SumsThatCouldOverflowGoToTheNextFamily) {
  MadeUpProduct product{.a = presets::int8_token, .w = presets::int8_token, .k = 130944};
  EXPECT_EQ(chosen(product).kernel, Kernel::narrow);
  product.k = 131072;
  EXPECT_EQ(chosen(product).kernel, Kernel::mma);
}

TEST(Sm90Plan, APartitionOfACardGetsOnlyClustersThatFit) {
  DeviceFacts facts = kH100;
  for (const int largest : {1, 2, 4}) {
    facts.largest_cluster = largest;
    for (const MadeUpProduct& product : usual_products()) {
      int most = 0;
      for (const Candidate& each : candidates_on(facts, product.problem()))
        most = std::max(most, each.family == &sm90::kFamily ? each.plan.cluster : 0);
      EXPECT_EQ(most, largest);
    }
  }
}

TEST(Sm90Launch, EveryPlanHasLegalTensorMapsAndAGridThatFits) {
  Random random(0);
  for (int round = 0; round < 300 && !HasFailure(); ++round) {
    MadeUpProduct product = usual_products()[round % usual_products().size()];
    product.m = random.between(1, random.pick({4, 300, 70000}));
    product.n = random.between(1, 2000) * random.pick({1, 8});
    product.k = 16 * random.between(1, 1000);
    product.batches = random.pick({1, 1, 3});
    DeviceFacts facts = kH100;
    facts.multiprocessors = random.pick({16, 114, 132});
    const problem::Linear problem = product.problem();
    for (const Candidate& candidate : candidates_on(facts, problem)) {
      if (candidate.family != &sm90::kFamily) continue;
      SCOPED_TRACE(::testing::Message() << "round " << round << ", " << name(candidate.plan));
      const sm90::Launch launch = sm90::make_launch(problem, candidate, nullptr, facts, true);
      for (const sm90::TensorMapSpec& map : {launch.a, launch.w[0], launch.out, launch.a_scales})
        expect_legal(map);
      EXPECT_EQ(launch.blocks, launch.args.clusters * candidate.plan.cluster);
      if (candidate.plan.kernel == Kernel::wide) {
        EXPECT_LE(launch.blocks, static_cast<uint32_t>(facts.multiprocessors));
      } else {
        EXPECT_EQ(launch.args.clusters, launch.args.schedule.count);
        EXPECT_LE(launch.args.cluster, launch.args.steps);
      }
    }
  }
}

TEST(Sm90Launch, TheBlocksOfAFewExpertsGetAMultiprocessorEach) {
  const auto asks_for_half = [](int64_t rows) {
    MadeUpProduct product{.w = presets::mxfp4, .m = rows, .n = 2048, .k = 768};
    product.grouped = true;
    product.batches = 128;
    const problem::Linear problem = product.problem();
    const Candidate candidate = candidates_on(kH100, problem).front();
    return sm90::make_launch(problem, candidate, nullptr, kH100, true).least_shared_bytes >=
           kH100.shared_bytes_per_multiprocessor / 2;
  };
  EXPECT_TRUE(asks_for_half(4));
  EXPECT_FALSE(asks_for_half(128));
}

// This does what TMA does with the output's map: a box's row is stored unless it lies past kSubtileRows.
TEST(Sm90Launch, AStoreIsClippedToItsTilesLiveRows) {
  using kernels::sm90::kSubtileRows;
  for (uint32_t rows = 1; rows <= 64; ++rows) {
    const kernels::Tile tile{.output_row = 1000, .rows = rows};
    std::vector<uint32_t> stored;
    for (uint32_t first = 0; first < 64; first += kSubtileRows) {
      const auto [clipped_row, row] = kernels::sm90::output_origin(tile, first);
      for (uint32_t at = clipped_row; at < kSubtileRows; ++at) stored.push_back(row + at - kSubtileRows);
    }
    ASSERT_EQ(stored.size(), rows);
    for (uint32_t i = 0; i < rows; ++i) ASSERT_EQ(stored[i], 1000 + i);
  }
}

}  // namespace
}  // namespace narrowcast::test
