// Small inputs whose right bytes are known, most of them from faults reported in other libraries.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "tests/cpp/harness.hpp"

namespace narrowcast::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsNan;

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

Scheme with(Scheme scheme, Pow2 pow2) {
  scheme.pow2 = pow2;
  return scheme;
}

class KnownValues : public OnDevice {
 protected:
  // Runs the row as it is, and with zeros after it, which lets a tuned kernel take it.
  static Result row(const Scheme& scheme, std::vector<float> values, DType dtype = DType::bf16,
                    std::optional<float> scale = std::nullopt) {
    const auto run = [&] {
      return run_quantize(device(), {.scheme = scheme,
                                     .shape = {1, static_cast<int64_t>(values.size())},
                                     .x = Values::of(dtype, values),
                                     .scale_value = scale});
    };
    Result ragged = run();
    values.resize((values.size() + 15) / 16 * 16);
    Result padded = run();
    padded.data.resize(ragged.data.size());
    EXPECT_TRUE(same_bytes(padded, ragged));
    return ragged;
  }

  static Bytes at_scale_one(Format format, const std::vector<float>& values, DType dtype = DType::bf16) {
    return row({.format = format}, values, dtype, 1).data;
  }

  static std::vector<float> dequantized(const Result& q, DType dtype = DType::fp32) {
    return floats_of(dtype, run_dequantize(device(), q, dtype));
  }
};

INSTANTIATE_TEST_SUITE_P(Devices, KnownValues, ::testing::ValuesIn(all_devices()), device_name);

TEST_P(KnownValues, DividesRatherThanMultipliesByAReciprocal) {
  EXPECT_THAT(row(presets::fp8_token, {13, 4.875}).data, ElementsAre(0x7E, 0x72));
  EXPECT_THAT(row(presets::fp8_token, {19, 7.125}).data, ElementsAre(0x7E, 0x72));
}

TEST_P(KnownValues, ZeroAndTinyBlocksGetTheSmallestScale) {
  const Result zero = row(presets::fp8_token, {0, -0.0F});
  EXPECT_THAT(zero.scales(), ElementsAre(0x1p-126F));
  EXPECT_THAT(zero.data, ElementsAre(0x00, 0x80));
  const Result tiny = row(presets::fp8_token, {0x1p-123F, 0});
  EXPECT_THAT(tiny.scales(), ElementsAre(0x1p-126F));
  EXPECT_THAT(tiny.data, ElementsAre(0x50, 0x00));
}

TEST_P(KnownValues, OverflowSaturates) {
  EXPECT_THAT(at_scale_one(Format::e4m3, {448, 480, -1000, kInf, kNan}),
              ElementsAre(0x7E, 0x7E, 0xFE, 0x7E, 0x7F));
  EXPECT_THAT(at_scale_one(Format::e4m3, {448, 480, -1000}), ElementsAre(0x7E, 0x7E, 0xFE));
  EXPECT_THAT(at_scale_one(Format::e5m2, {1e6, -kInf, -kNan}), ElementsAre(0x7B, 0xFB, 0x7F));
}

TEST_P(KnownValues, IntegersRoundToEvenAndSaturate) {
  EXPECT_THAT(at_scale_one(Format::int8, {0.5, 1.5, 2.5, 126.5, 127.6, 300, -300}, DType::fp32),
              ElementsAre(0, 2, 2, 126, 127, 127, 0x80));
  EXPECT_THAT(at_scale_one(Format::int4, {-1, 2.5, 9, -9, 3}), ElementsAre(0x2F, 0x87, 0x03));
}

TEST_P(KnownValues, TowardZeroTruncates) {
  const Scheme scheme{.format = Format::int8, .rounding = Rounding::toward_zero};
  EXPECT_THAT(row(scheme, {1.75, -1.75, 0.5, 200}, DType::bf16, 1).data, ElementsAre(1, 0xFF, 0, 127));
}

TEST_P(KnownValues, FnuzHasNoNegativeZero) {
  EXPECT_THAT(at_scale_one(Format::e4m3fnuz, {-0.0F, -1e-9, 1, 240, 300}),
              ElementsAre(0x00, 0x00, 0x40, 0x7F, 0x7F));
}

TEST_P(KnownValues, ANanSpoilsItsOwnBlockAlone) {
  std::vector<float> values(512, 1);
  values[300] = kNan;
  const Result q = run_quantize(device(), {presets::fp8_group128, {2, 256}, Values::of(DType::bf16, values)});
  EXPECT_THAT(q.scales(), ElementsAre(1.0F / 448, 1.0F / 448, IsNan(), 1.0F / 448));
  for (size_t i = 0; i < q.data.size(); ++i) ASSERT_EQ(q.data[i], i / 128 == 2 ? 0 : 0x7E) << i;
}

TEST_P(KnownValues, Fp4TiesGoToEven) {
  const Result q = row(presets::mxfp4, {0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6});
  EXPECT_THAT(q.scale, ElementsAre(127));
  EXPECT_THAT(q.data, ElementsAre(0x20, 0x42, 0x64, 0x76));
}

TEST_P(KnownValues, ThePowerOfTwoRulesDiffer) {
  const auto scale_bytes = [](float amax) {
    Bytes bytes;
    for (const Pow2 rule : {Pow2::floor, Pow2::up, Pow2::even})
      bytes.push_back(row(with(presets::mxfp4, rule), {amax}).scale[0]);
    return bytes;
  };
  EXPECT_THAT(scale_bytes(6.5), ElementsAre(127, 128, 127));
  EXPECT_THAT(scale_bytes(7), ElementsAre(127, 128, 128));
}

TEST_P(KnownValues, RoundingUpSeesTheLastBit) {
  EXPECT_THAT(row(presets::mxfp8, {0.4375}, DType::fp32).scales(), ElementsAre(0x1p-10F));
  EXPECT_THAT(row(presets::mxfp8, {std::nextafter(0.4375F, 1.0F)}, DType::fp32).scales(),
              ElementsAre(0x1p-9F));
}

TEST_P(KnownValues, RoundingUpTakesTheQuotientAsFp32RoundsIt) {
  const float one_past = std::nextafter(448 * 0x1p-127F, 1.0F);
  EXPECT_THAT(row(presets::mxfp8, {one_past}, DType::fp32).scale, ElementsAre(0));
  EXPECT_THAT(row(presets::mxfp8, {std::nextafter(one_past, 1.0F)}, DType::fp32).scale, ElementsAre(1));
}

TEST_P(KnownValues, CodesAreTakenAgainstTheStoredScale) {
  const Result q = row(with(presets::fp8_group128, Pow2::up), std::vector<float>(128, 3));
  EXPECT_THAT(q.scales(), ElementsAre(0x1p-7F));
  EXPECT_THAT(q.data, Each(0x7C));
  EXPECT_THAT(dequantized(q), Each(3));
}

TEST_P(KnownValues, TheMultiplierMayExceedFp16) {
  const Result q = row(with(presets::fp8_group128, Pow2::up), std::vector<float>(128, 0x1p-10F), DType::fp16);
  EXPECT_THAT(q.scales(), ElementsAre(0x1p-18F));
  EXPECT_THAT(q.data, Each(0x78));
}

TEST_P(KnownValues, AZeroNvfp4BlockHasAFiniteScale) {
  std::vector<float> values(16, 0);
  values.resize(32, 0.01F);
  EXPECT_THAT(row(presets::nvfp4, values).scale, ElementsAre(0x01, 0x7E));
}

TEST_P(KnownValues, AnUnusableGlobalScaleSpoilsEveryBlock) {
  for (const float global_scale : {0.0F, -1.0F, kInf, kNan}) {
    const Result q = run_quantize(device(), {.scheme = presets::nvfp4,
                                             .shape = {32},
                                             .x = Values::of(DType::bf16, std::vector<float>(32, 1)),
                                             .global_scale = global_scale});
    EXPECT_THAT(q.scale, ElementsAre(0x7F, 0x7F));
    EXPECT_THAT(q.data, Each(0));
  }
}

TEST_P(KnownValues, TheEndsOfE8m0Decode) {
  EXPECT_THAT(dequantized({presets::mxfp8, {8}, Bytes(8, 0x38), {0}}), Each(0x1p-127F));
  EXPECT_THAT(dequantized({presets::mxfp8, {8}, Bytes(8, 0x38), {255}}), Each(IsNan()));
}

TEST_P(KnownValues, FiniteInputComesBackFinite) {
  const Result q = row(presets::mxfp4, std::vector<float>(8, 57344), DType::fp16);
  EXPECT_THAT(dequantized(q, DType::fp16), Each(65504));
}

TEST_P(KnownValues, ScalesWhoseProductOverflowsSaturate) {
  const Result q{presets::nvfp4, {8}, Bytes(4, 0x90), {0x7E}, {}, bytes_of(DType::fp32, {1e37})};
  EXPECT_THAT(dequantized(q, DType::fp16), ElementsAre(0, -65504, 0, -65504, 0, -65504, 0, -65504));
}

TEST_P(KnownValues, FnuzConversionMendsTheSpecialBytes) {
  const Result q =
      run_to_fnuz(device(), {presets::fp8_tensor, {4}, {0x80, 0x38, 0x7E, 0x7F}, bytes_of(DType::fp32, {1})});
  EXPECT_THAT(q.data, ElementsAre(0x00, 0x38, 0x7E, 0x80));
  EXPECT_THAT(q.scales(), ElementsAre(2));
}

TEST_P(KnownValues, AConstantRowHasAZeroPoint) {
  const Result q =
      row({.format = Format::int8, .block = Block::token(), .zero_point = true}, std::vector<float>(16, 3));
  EXPECT_THAT(floats_of(DType::int32, q.zero_point), ElementsAre(-128));
  EXPECT_THAT(q.data, Each(127));
}

TEST_P(KnownValues, AnOffsetIsAddedBeforeTheScale) {
  Result q{presets::int8_token, {1, 2}, {3, 0xFE}, bytes_of(DType::fp32, {2})};
  q.offset = Values::of(DType::fp16, {0.5});
  EXPECT_THAT(dequantized(q), ElementsAre(7, -3));
}

TEST_P(KnownValues, HiFloat8Corners) {
  EXPECT_THAT(at_scale_one(Format::hif8, {1.0625, -1e-9, 1e6, 0x1p-23F}),
              ElementsAre(0x09, 0x00, 0x6E, 0x01));
}

TEST_P(KnownValues, CastWithoutSaturationOverflows) {
  const auto cast = [](Format format, const std::vector<float>& values) {
    return run_cast(device(), {{.format = format}, {3}, Values::of(DType::fp32, values)}, false);
  };
  EXPECT_THAT(cast(Format::e4m3, {464, 465, -kInf}), ElementsAre(0x7E, 0x7F, 0x7F));
  EXPECT_THAT(cast(Format::e5m2, {61439, 61440, -kInf}), ElementsAre(0x7B, 0x7C, 0xFC));
  EXPECT_THAT(cast(Format::hif8, {40959, 40960, -1e9}), ElementsAre(0x6E, 0x6F, 0xEF));
}

}  // namespace
}  // namespace narrowcast::test
