// Products of FP8 tokens and prepacked 4-bit weights whose answers are known.
#include <gmock/gmock.h>

#include <array>
#include <cmath>

#include "narrowcast/formats/element.hpp"
#include "narrowcast/problem/folding.hpp"
#include "tests/cpp/products.hpp"

namespace narrowcast::test {
namespace {

class Fp8ByFourBits : public KnownProducts {
 protected:
  // Token t picks column t of the weight.
  static void expect_weights(const Scheme& scheme, const Dims& shape, const CellValues& codes,
                             const CellValues& scales) {
    const auto identity = [](int64_t row, int64_t column) { return row == column ? 1.0F : 0.0F; };
    Product product{Side::of(presets::fp8_token, {shape[1], shape[1]}, identity),
                    Side::of(scheme, shape, codes, scales)};
    product.w.prepacked = true;
    for (const bool fast_accum : {false, true}) {
      product.options.fast_accum = fast_accum;
      expect(product, [&](int64_t token, int64_t n) {
        return codes(n, token) * scales(n, token / scheme.block.columns);
      });
    }
  }

  static CellValues every_code(Format format) {
    return [format](int64_t row, int64_t column) {
      return formats::decode(format, (row / 2 + row % 2 * 7 + 3 * column + column / 16) % 16);
    };
  }
};

TEST_P(Fp8ByFourBits, EveryCodeAtEveryPlace) {
  for (const Scheme& scheme : {presets::int4_group128, presets::mxfp4}) {
    expect_weights(
        scheme, {size(128, 8), size(256, 32)}, every_code(scheme.format),
        [](int64_t row, int64_t group) { return std::ldexp(1.0F, static_cast<int>((row + 5 * group) % 7)); });
  }
}

// Each panel has one more step between a row's scales than the one before, so that the later ones do not
// fold.
TEST_P(Fp8ByFourBits, NoWeightIsRoundedHoweverFarApartItsScalesAre) {
  for (const int top : {-100, 0, 120}) {
    expect_weights(presets::mxfp4, {size(64 * 20, 8), size(256, 64)}, every_code(Format::e2m1),
                   [top](int64_t row, int64_t group) {
                     return std::ldexp(
                         1.0F, top - static_cast<int>((row + group) % 3 == 0 ? row / 64 + row % 2 : 0));
                   });
  }
}

TEST_P(Fp8ByFourBits, OneRowThatDoesNotFoldLeavesItsNeighboursExact) {
  expect_weights(presets::mxfp4, {size(256, 8), size(256, 64)}, every_code(Format::e2m1),
                 [](int64_t row, int64_t group) { return row % 150 == 5 && group == 1 ? 0x1p-40F : 2.0F; });
}

TEST_P(Fp8ByFourBits, AGroupOfZerosMayHaveAnyScale) {
  const auto codes = [](int64_t row, int64_t column) {
    return column < 32 ? 0 : every_code(Format::e2m1)(row, column);
  };
  expect_weights(presets::mxfp4, {size(254, 8), size(128, 64)}, codes, [](int64_t row, int64_t group) {
    return group == 0 ? std::ldexp(1.0F, static_cast<int>(row) - 127) : 0.25F;
  });
}

TEST_P(Fp8ByFourBits, NanIsNotHidden) {
  const auto second = [](int64_t row, int64_t) { return row == 1 ? NAN : 1.0F; };
  for (const Scheme& scheme : {presets::int4_group128, presets::mxfp4}) {
    Product product{Side::of(presets::fp8_token, {3, 32}, second), Side::of(scheme, {4, 32}, kOnes, second)};
    product.w.prepacked = true;
    expect(product, [&](int64_t token, int64_t n) { return 32 * second(token, 0) * second(n, 0); });
  }
}

INSTANTIATE_TEST_SUITE_P(, Fp8ByFourBits, ::testing::ValuesIn(all_devices()), device_name);

// A row that is wrongly said not to fold gives the right answer, but slowly.
TEST(Folding, ARowKeepsItsLargestExponentIfItsOtherGroupsAreNearOrZero) {
  const std::array first_scales{0x1p-11F, 0x1p-12F, 0x1p11F, 0x1p12F, NAN, 0x1p-127F, 0x1p100F, NAN};
  const auto codes = [](int64_t row, int64_t column) { return row >= 5 && column < 32 ? -0.0F : 0.5F; };
  const auto scales = [&](int64_t row, int64_t group) { return group == 0 ? first_scales.at(row) : 1.0F; };
  Product product{Side::of(presets::fp8_token, {1, 64}, kOnes),
                  Side::of(presets::mxfp4, {8, 64}, codes, scales)};
  product.w.prepacked = true;
  const PlacedProduct placed(Device::cpu(), product);
  const auto* exponents = reinterpret_cast<const uint8_t*>(placed.problem().w[0].row_exponents);
  constexpr uint32_t kNo = problem::kNoFold;
  EXPECT_THAT(Bytes(exponents, exponents + 8),
              ::testing::ElementsAre(127, kNo, 138, kNo, kNo, 127, 127, kNo));
}

}  // namespace
}  // namespace narrowcast::test
