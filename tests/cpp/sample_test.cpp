// Small samples of the matmuls and of prepacking, which scripts/check_gpu runs under compute-sanitizer. That
// slows a kernel by orders of magnitude, so a sample launches each kind of kernel only a few times.
#include <gmock/gmock.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "api/copies.hpp"
#include "matmul/run.hpp"
#include "tests/cpp/planning.hpp"
#include "tests/cpp/products.hpp"

namespace narrowcast::test {
namespace {

using matmul::Candidate;

// A product for each main loop. K is long enough that the ring of stages wraps, and M and N end inside a
// tile.
std::vector<Product> sample_products(bool grouped) {
  constexpr int64_t kM = 40;
  constexpr int64_t kN = 72;
  constexpr int64_t kK = 1792;
  using namespace presets;
  Random random(0);
  std::vector<Product> products;
  const auto add = [&](const Side& a, const Scheme& w) {
    Product product{a, small_integers(random, w, grouped ? Dims{2, kN, kK} : Dims{kN, kK})};
    product.w.prepacked = formats::is_packed(w.format);
    if (grouped) add_random_segments(random, product);
    products.push_back(product);
  };
  for (const auto& [a, w] :
       {std::pair{fp8_token, fp8_token}, std::pair{fp8_group128, fp8_block128},
        std::pair{int8_token, int8_token}, std::pair{fp8_token, int4_group128}, std::pair{fp8_token, mxfp4}})
    add(small_integers(random, a, {kM, kK}), w);
  add({{{}, {kM, kK}, small_integers(random, DType::bf16, kM * kK).bytes}, DType::bf16}, int4_group128);
  return products;
}

// The family's first plan of each kind: for each of its kernels' names, with a cluster and without.
std::vector<LinearPlan> sample_plans(const std::vector<Candidate>& candidates, std::string_view family) {
  std::set<std::tuple<LinearPlan::Kernel, bool>> kinds;
  std::vector<LinearPlan> plans;
  for (const Candidate& each : candidates) {
    if (each.family->name == family && kinds.emplace(each.plan.kernel, each.plan.cluster > 1).second)
      plans.push_back(each.plan);
  }
  return plans;
}

class Sanitizer : public OnDevice {
 protected:
  static void multiply(std::string_view family, bool grouped) {
    DeviceFacts facts;
    matmul::FamilySet usable;
    require(gpu_facts(device().index, facts));
    require(matmul::families_in_use(facts, usable));
    size_t launches = 0;
    for (const Product& product : sample_products(grouped)) {
      const PlacedProduct placed(device(), product);
      const auto plans = sample_plans(matmul::candidates(placed.problem(), facts, usable), family);
      if (plans.empty()) continue;
      const std::vector<float> expected = PlacedProduct(Device::cpu(), product).run();
      for (const LinearPlan& plan : plans)
        EXPECT_TRUE(close_to(placed.run(plan), expected)) << name(plan) << ": " << product;
      launches += plans.size();
    }
    if (launches == 0) GTEST_SKIP() << "this GPU does not run " << family;
  }

  void SetUp() override {
    OnDevice::SetUp();
    if (is_simulated(device())) GTEST_SKIP() << "the simulator checks every test's accesses by itself";
  }
};

TEST_P(Sanitizer, SampleOfGeneral) {
  multiply("general", false);
  multiply("general", true);
}

TEST_P(Sanitizer, SampleOfMma) {
  multiply("mma", false);
  multiply("mma", true);
}

TEST_P(Sanitizer, SampleOfSm90) { multiply("sm90", false); }

TEST_P(Sanitizer, SampleOfSm90Grouped) { multiply("sm90", true); }

TEST_P(Sanitizer, SampleOfPrepacking) {
  Random random(0);
  for (const Scheme& scheme : {presets::int4_group32_zp, presets::mxfp4, presets::fp8_token}) {
    Side w = small_integers(random, scheme, {70, 544});
    w.prepacked = true;
    Placer placer(device());
    const Rows out(device(), DType::bf16, w.q.shape, {});
    require(api::expand({.device = device()}, placer.place(w), 0, out.view()));
    const Bytes values = run_dequantize(Device::cpu(), w.q, DType::bf16);
    EXPECT_TRUE(close_to(floats_of(DType::bf16, out.read()), floats_of(DType::bf16, values)))
        << Product{w, w};

    const Stored plain(device(), w.q, {}, false);
    const Stored unpacked(device(), w.q, {}, true);
    PrepackedView packed{scheme, w.q.shape};
    const Buffer memory(device(), prepacked_size(packed));
    packed.memory = memory.span();
    require(prepack({.device = device()}, plain.view(), packed));
    require(unpack({.device = device()}, packed, unpacked.view()));
    EXPECT_TRUE(same_bytes(unpacked.read(), w.q)) << Product{w, w};
  }
}

INSTANTIATE_TEST_SUITE_P(, Sanitizer, ::testing::ValuesIn(gpus()), device_name);

// Else a change to a planner could empty a sample, which would then only report that it was skipped.
TEST(SanitizerPlans, ReachEveryFamilyOfHopper) {
  for (const bool grouped : {false, true}) {
    for (const Product& product : sample_products(grouped)) {
      const auto candidates = candidates_on(kH100, PlacedProduct(Device::cpu(), product).problem());
      const bool fp8_by_4_bits = product.w.prepacked && product.a.plain == DType::none;
      EXPECT_EQ(sample_plans(candidates, "general").size(), 1U) << product;
      EXPECT_EQ(sample_plans(candidates, "mma").size(), fp8_by_4_bits ? 0U : grouped ? 1U : 2U) << product;
      EXPECT_EQ(sample_plans(candidates, "sm90").size(), grouped ? 3U : 4U) << product;
    }
  }
}

}  // namespace
}  // namespace narrowcast::test
