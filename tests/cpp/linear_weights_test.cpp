// Weight-only products whose answers are known. Each runs under every plan, plain and prepacked.
#include <gmock/gmock.h>

#include <cmath>

#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "tests/cpp/products.hpp"

namespace narrowcast::test {
namespace {

using presets::fp8_block128;
using presets::fp8_token;
using ::testing::HasSubstr;

class LinearWeights : public KnownProducts {
 protected:
  static void expect_both(DType dtype, int64_t m, const CellValues& x, const Side& w,
                          const CellValues& expected) {
    Product product{Side::of(dtype, {m, w.q.shape.back()}, x), w};
    expect(product, expected);
    product.w.prepacked = true;
    expect(product, expected);
  }

  static float identity(int64_t row, int64_t column) { return row == column ? 1 : 0; }
};

TEST_P(LinearWeights, EveryFiniteCodeAtEveryPlace) {
  const int64_t k = size(128, 16);
  for (const Format format : {Format::int4, Format::int8, Format::e2m1, Format::e4m3, Format::e4m3fnuz,
                              Format::e5m2, Format::hif8}) {
    const int count = 1 << formats::code_bits(format);
    const auto values = [&](int64_t row, int64_t column) {
      const float value = formats::decode(format, (row / 2 + row % 2 * 7 + 19 * column) % count);
      return std::isfinite(value) ? value : 0;
    };
    const Side w =
        Side::of({format, Block::token()}, {is_simulated(device()) ? count : 2 * count, k}, values);
    for (const DType dtype : {DType::bf16, DType::fp16})
      expect_both(dtype, k, identity, w, [&](int64_t token, int64_t n) { return values(n, token); });
  }
}

TEST_P(LinearWeights, EveryScaleByteThatTheTypeCanHold) {
  for (const Scheme& scheme : {presets::nvfp4, presets::mxfp4, presets::mxfp8}) {
    const DType scale_dtype = formats::scale_dtype(scheme.scale_format);
    const auto codes = [&](int64_t row, int64_t column) {
      return formats::decode(scheme.format,
                             scheme.format == Format::e2m1 ? (row + column) % 16 : column * 126 / 15 % 127);
    };
    const float largest = formats::highest_value(scheme.format);
    for (const DType dtype : {DType::bf16, DType::fp16}) {
      // Not bf16's subnormals, which matrix units may flush.
      const float least = (dtype == DType::fp16 ? 0x1p-24F : 0x1p-126F) / formats::decode(scheme.format, 1);
      const auto scales = [&](int64_t row, int64_t) {
        const float scale = formats::to_float(scale_dtype, row);
        const bool holds = scale == 0 || (std::fabs(scale) >= least &&
                                          std::fabs(scale) * largest <= formats::largest_finite(dtype));
        return holds ? scale : 1;
      };
      expect_both(dtype, 16, identity, Side::of(scheme, {256, 16}, codes, scales),
                  [&](int64_t token, int64_t n) { return codes(n, token) * scales(n, 0); });
    }
  }
}

TEST_P(LinearWeights, Fp16DoesNotOverflowBeforeAnOuterScale) {
  Side w = Side::of(presets::nvfp4, {8, 128}, all(6), all(448));
  w.q.global_scale = bytes_of(DType::fp32, {0x1p-10F});
  expect_both(DType::fp16, 2, kOnes, w, all(336));
  expect_both(DType::fp16, 2, all(0x1p-10F), Side::of(fp8_token, {8, 128}, all(448), all(1024)), all(57344));
}

TEST_P(LinearWeights, SmallScalesAreNotFlushed) {
  for (const DType dtype : {DType::bf16, DType::fp16})
    expect_both(dtype, 2, kOnes, Side::of(presets::nvfp4, {8, 128}, kOnes, all(0x1p-9F)), all(0.25F));
  expect_both(DType::fp16, 2, kOnes, Side::of(fp8_block128, {8, 128}, all(256), all(0x1.8p-26F)),
              all(0x1.8p-11F));
}

TEST_P(LinearWeights, ZeroPointsDoNotWrap) {
  for (const Format format : {Format::int4, Format::int8}) {
    const Scheme scheme{.format = format, .block = Block::group(128), .zero_point = true};
    const float low = formats::lowest_value(format);
    for (const DType dtype : {DType::bf16, DType::fp16}) {
      expect_both(dtype, 1, kOnes, Side::of(scheme, {8, 128}, all(low + 3), kOnes, all(low)), all(384));
      expect_both(dtype, 1, kOnes, Side::of(scheme, {8, 128}, all(-low - 1), kOnes, all(low)),
                  all(128 * (-2 * low - 1)));
      expect_both(dtype, 1, kOnes, Side::of(scheme, {8, 128}, all(5), all(0.3F), all(5)), all(0));
    }
  }
}

TEST_P(LinearWeights, NanIsNotHidden) {
  const auto second = [](int64_t row, int64_t) { return row == 1 ? NAN : 1.0F; };
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    const auto expected = [&](int64_t, int64_t column) { return 32 * second(column, 0); };
    for (const Scheme& scheme : {presets::int4_group128, presets::mxfp4, presets::nvfp4})
      expect_both(dtype, 1, kOnes, Side::of(scheme, {4, 32}, kOnes, second), expected);
    for (const Scheme& scheme : {fp8_token, presets::hif8_token})
      expect_both(dtype, 1, kOnes, Side::of(scheme, {4, 32}, second), expected);
  }
}

TEST_P(LinearWeights, LayersThatFitNoTile) {
  if (is_simulated(device())) GTEST_SKIP() << "too slow to simulate";
  Random random(3);
  for (const auto& [n, k] : {std::pair{32, 10944}, {192, 1368}, {576, 1368}}) {
    const auto small = [&](int64_t, int64_t) { return static_cast<float>(random.between(-8, 8)); };
    Product product{Side::of(DType::fp16, {19, k}, small),
                    small_integers(random, {Format::int4, Block::group(64)}, {n, k})};
    const std::vector<float> expected = PlacedProduct(Device::cpu(), product).run();
    product.w.prepacked = true;
    expect_product(device(), product, expected);
  }
}

INSTANTIATE_TEST_SUITE_P(, LinearWeights, ::testing::ValuesIn(all_devices()), device_name);

TEST(LinearArguments, PrepackingRefusesWhatDoesNotFit) {
  const Stored w(Device::cpu(), Side::of(presets::mxfp4, {8, 64}, kOnes).q, {}, false);
  PrepackedView packed{presets::mxfp4, {8, 64}};
  const Buffer memory(Device::cpu(), prepacked_size(packed) + 8);
  packed.memory = memory.span();
  EXPECT_THAT(prepack({}, w.view(), packed).message(), HasSubstr("out.data has shape"));
  packed.memory = memory.span().subspan(8);
  EXPECT_THAT(prepack({}, w.view(), packed).message(), HasSubstr("multiple of 16"));
  packed.scheme = presets::nvfp4;
  EXPECT_THAT(unpack({}, packed, w.view()).message(), HasSubstr("one shape, one scheme"));
  EXPECT_THAT(linear({}, packed, w.view(), {}).message(), HasSubstr("only a weight can be prepacked"));
  packed.shape = {0, 64};
  EXPECT_EQ(prepacked_size(packed), 0);
  EXPECT_THAT(prepack({}, w.view(), packed).message(), HasSubstr("not empty"));
}

}  // namespace
}  // namespace narrowcast::test
