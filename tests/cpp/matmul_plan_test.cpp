// What holds for the plans of every matmul family, on devices that this machine need not have.
#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <set>

#include "narrowcast/kernels/matmul/schedule/dense.hpp"
#include "tests/cpp/planning.hpp"
#include "tests/cpp/products.hpp"

namespace narrowcast::test {
namespace {

using matmul::Candidate;
using matmul::FamilySet;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::set<std::string_view> families_of(const std::vector<Candidate>& all) {
  std::set<std::string_view> names;
  for (const Candidate& candidate : all) names.insert(candidate.family->name);
  return names;
}

TEST(MatmulPlan, EveryKernelCanBeReached) {
  Random random(0);
  std::map<const matmul::Family*, std::set<size_t>> reached;
  std::vector<Product> products = products_for_every_kernel(random, 290, false);
  std::ranges::move(products_for_every_kernel(random, 290, true), std::back_inserter(products));
  for (const Product& product : products) {
    const PlacedProduct placed(Device::cpu(), product);
    for (const DeviceFacts& facts : {kH100, kA100, kMi300}) {
      for (const Candidate& candidate : candidates_on(facts, placed.problem()))
        reached[candidate.family].insert(candidate.instance);
    }
  }
  for (const matmul::Family* family : matmul::families())
    EXPECT_EQ(reached[family].size(), family->instances) << family->name;
}

TEST(MatmulPlan, RememberedCandidatesAreThoseOfTheProblem) {
  matmul::RecentCandidates recent;
  const auto expect_right = [&](const problem::Linear& problem, const DeviceFacts& facts) {
    const std::vector<Candidate>& all = recent.of(problem, facts, matmul::usable_families(facts, {}));
    const auto summary = [](const Candidate& each) { return std::pair(each.plan, each.microseconds); };
    EXPECT_TRUE(std::ranges::equal(all, candidates_on(facts, problem), {}, summary, summary));
    return all.data();
  };
  for (MadeUpProduct product : usual_products()) {
    for (const int64_t m : {1, 300, 1}) {
      product.m = m;
      problem::Linear problem = product.problem();
      const Candidate* first = expect_right(problem, kH100);
      problem.a.data.data += 4096;
      EXPECT_EQ(expect_right(problem, kH100), first);
      expect_right(problem, kA100);
      problem.out.data += 2;
      expect_right(problem, kH100);
      problem.a.data.data += 8;
      expect_right(problem, kH100);
    }
  }
}

// A tuning table finds a plan by its name alone.
TEST(MatmulPlan, NamesAreUniqueAndEstimatesArePositive) {
  for (MadeUpProduct product : usual_products()) {
    for (const int64_t m : {1, 33, 1000, 1 << 20}) {
      product.m = m;
      std::set<std::string> names;
      for (const Candidate& candidate : candidates_on(kH100, product.problem())) {
        EXPECT_TRUE(names.insert(name(candidate.plan)).second) << name(candidate.plan);
        EXPECT_TRUE(std::isfinite(candidate.microseconds) && candidate.microseconds > 0)
            << name(candidate.plan);
      }
    }
  }
}

TEST(MatmulPlan, ADeviceGetsOnlyTheFamiliesThatItRuns) {
  for (const MadeUpProduct& product : usual_products()) {
    EXPECT_THAT(families_of(candidates_on(kH100, product.problem())), ElementsAre("general", "mma", "sm90"));
    EXPECT_THAT(families_of(candidates_on(kA100, product.problem())), ElementsAre("general", "mma"));
    EXPECT_THAT(families_of(candidates_on(kMi300, product.problem())), ElementsAre("general", "mma"));
  }
}

TEST(MatmulPlan, ADisabledFamilyOffersNoPlanAndNoLayout) {
  EXPECT_TRUE(matmul::wants_prepacked(presets::mxfp4, false, matmul::usable_families(kH100, {})));
  for (const char* text : {"sm90,mma", " mma sm90, ", "sm90,sm90,library,mma"}) {
    FamilySet disabled;
    require(matmul::parse_disabled(text, disabled));
    const FamilySet usable = matmul::usable_families(kH100, disabled);
    EXPECT_THAT(families_of(matmul::candidates(usual_products()[0].problem(), kH100, usable)),
                ElementsAre("general"));
    EXPECT_FALSE(matmul::wants_prepacked(presets::mxfp4, false, usable));
  }
}

TEST(MatmulPlan, TheLibraryServesWhereNoFamilyBeatsIt) {
  const auto uses_library = [](const DeviceFacts& facts, const char* text) {
    FamilySet disabled;
    require(matmul::parse_disabled(text, disabled));
    return matmul::usable_families(facts, disabled).test(matmul::kLibraryBit);
  };
  EXPECT_TRUE(uses_library(kA100, "") && uses_library(kH100, "sm90"));
  EXPECT_FALSE(uses_library(kH100, "") || uses_library(kH100, "sm90,library"));
}

TEST(MatmulPlan, OnlyAKnownFamilyWithAFallbackCanBeDisabled) {
  FamilySet disabled;
  EXPECT_THAT(matmul::parse_disabled("sm90,sm9O", disabled).message(),
              AllOf(HasSubstr("'sm9O'"), HasSubstr("are: sm90")));
  EXPECT_THAT(matmul::parse_disabled("general", disabled).message(), HasSubstr("'general'"));
  EXPECT_TRUE(matmul::parse_disabled("", disabled).ok());
  EXPECT_TRUE(disabled.none());
}

TEST(DenseSchedule, ItsTilesCoverEachOutputOnce) {
  for (const uint32_t m : {1, 128, 2049, 4500}) {
    // Three rows lie between one batch's output and the next.
    const problem::Linear problem{.batches = 2, .m = m, .n = 200, .out_matrix_rows = m + 3};
    const kernels::DenseSchedule schedule(problem, 128, 64);
    std::vector<int> stores(size_t{2} * problem.out_matrix_rows * 4);
    for (uint32_t index = 0; index < schedule.count; ++index) {
      const kernels::Tile tile = schedule.at(index);
      EXPECT_EQ(tile.weight, tile.input_matrix);
      EXPECT_EQ(tile.output_row, tile.input_matrix * problem.out_matrix_rows + tile.input_row);
      for (uint32_t row = 0; row < tile.rows; ++row)
        ++stores.at((tile.output_row + row) * 4 + tile.channel / 64);
    }
    for (size_t at = 0; at < stores.size(); ++at)
      ASSERT_EQ(stores[at], at / 4 % problem.out_matrix_rows < m ? 1 : 0) << m << " rows, at " << at;
  }
}

}  // namespace
}  // namespace narrowcast::test
