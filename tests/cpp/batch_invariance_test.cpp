// With batch_invariant, a row's bytes are the same under every plan, at every place, and in every batch.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "narrowcast/formats/element.hpp"
#include "tests/cpp/products.hpp"

namespace narrowcast::test {
namespace {

struct Pair {
  std::optional<Scheme> a;
  Scheme w;
  DType values = DType::bf16;
};

// Values of many sizes, so that a sum in any other order rounds otherwise.
float noise(int64_t row, int64_t column) {
  const auto mixed = static_cast<uint32_t>(row * 7919 + column) * 2654435761U;
  return std::ldexp(static_cast<float>(mixed >> 22) / 64 - 8, -static_cast<int>(mixed >> 19 & 3));
}

class BatchInvariance : public KnownProducts {
 protected:
  static Side side(const Scheme& scheme, const Dims& shape, const CellValues& values) {
    const auto scales = [&](int64_t row, int64_t group) {
      return std::fabs(values(row, 1000 + group)) + 0.37F;
    };
    return Side::of(scheme, shape, values, scales,
                    [&](int64_t row, int64_t) { return std::round(values(row, 0)); });
  }

  // Every token is one of three.
  static Product product(const Pair& pair, int64_t m, bool grouped, bool gated) {
    const auto tokens = [](int64_t row, int64_t column) { return noise(row % 3 + 5000, column); };
    const int64_t k = size(1440, 272);
    const Dims shape = grouped ? Dims{1, kN, k} : Dims{kN, k};
    Product result{pair.a ? side(*pair.a, {m, k}, tokens) : Side::of(pair.values, {m, k}, tokens),
                   side(pair.w, shape, noise)};
    result.w.prepacked = !pair.a || formats::is_packed(pair.w.format);
    if (gated) result.w_up = result.w;
    result.options = {.activation = gated ? Activation::silu : Activation::identity,
                      .fast_accum = true,
                      .batch_invariant = true};
    if (grouped) result.segments = Segments{{0}, {static_cast<int32_t>(m)}};
    return result;
  }

  static constexpr int64_t kN = 72;
};

TEST_P(BatchInvariance, EveryPlanAndBatchGivesARowTheSameBytes) {
  using namespace presets;
  Scheme zero_points = int4_group128;
  zero_points.zero_point = true;
  std::vector<Pair> pairs{
      {fp8_group128, fp8_block128}, {int8_token, int8_token}, {{}, int4_group128}, {fp8_token, mxfp4}};
  std::vector<int64_t> batches{1, 20};
  if (!is_simulated(device())) {
    pairs.insert(pairs.end(), {{fp8_token, fp8_token},
                               {fp8_group128, fp8_group128},
                               {int8_group128, int8_group128},
                               {fp8_token, int4_group128},
                               {{}, int4_group128, DType::fp16},
                               {{}, zero_points},
                               {{}, {Format::int4, Block::group(64), ScaleFormat::bf16}},
                               {{}, {Format::int4, Block::group(16)}},
                               {{}, mxfp4},
                               {{}, nvfp4},
                               {{}, int8_token},
                               {{}, fp8_token, DType::fp16},
                               {{}, hif8_token},
                               {nvfp4, nvfp4}});
    batches.insert(batches.end(), {9, 40, 100, 150, 300});
  }
  for (const Pair& pair : pairs) {
    for (int form = 0; form < 4; ++form) {
      const bool grouped = form % 2 == 1;
      const bool gated = form / 2 == 1;
      const std::vector<float> three = PlacedProduct(device(), product(pair, 3, grouped, gated)).run();
      for (const int64_t m : batches) {
        std::vector<float> expected(m * kN);
        std::ranges::generate(expected, [&, i = size_t{0}]() mutable { return three[i++ % three.size()]; });
        expect_product(device(), product(pair, m, grouped, gated), expected);
      }
    }
  }
}

TEST_P(BatchInvariance, RowsThatWouldTakeAnotherFamilyAreRefused) {
  if (!device().is_gpu()) GTEST_SKIP() << "the CPU has one way to multiply";
  Product shifted = product({{}, presets::int4_group128}, 2, false, false);
  shifted.a.placement.gap = 1;
  EXPECT_THAT([&] { PlacedProduct(device(), shifted).run(); },
              ::testing::ThrowsMessage<std::runtime_error>(
                  ::testing::HasSubstr("batch_invariant needs the rows of a")));
}

INSTANTIATE_TEST_SUITE_P(, BatchInvariance, ::testing::ValuesIn(all_devices()), device_name);

}  // namespace
}  // namespace narrowcast::test
