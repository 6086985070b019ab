// Shapes, strides and addresses. The harness fails any test that writes a guard byte or a gap.
#include <gmock/gmock.h>

#include <algorithm>
#include <cfenv>
#include <cmath>

#include "tests/cpp/harness.hpp"
#include "tests/cpp/random_cases.hpp"

namespace narrowcast::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

Values filled(const Dims& shape, float value) {
  return Values::of(DType::bf16, std::vector<float>(element_count(shape), value));
}

class Memory : public OnDevice {};

INSTANTIATE_TEST_SUITE_P(Devices, Memory, ::testing::ValuesIn(all_devices()), device_name);

TEST_P(Memory, WhatLiesPastARowStaysOutOfItsMaximum) {
  for (const Scheme& scheme :
       {presets::fp8_tensor, presets::fp8_token, presets::fp8_group128, presets::fp8_block128}) {
    const Result q = run_quantize(device(), {scheme, {2, 130}, filled({2, 130}, 1), {.gap = 126}});
    EXPECT_THAT(q.scales(), Each(1.0F / 448));
  }
}

TEST_P(Memory, TheLastBlockStopsAtTheEnd) {
  for (const Dims& shape : {Dims{1, 128}, Dims{3, 384}, Dims{17, 128}}) {
    for (const Scheme& scheme :
         {presets::fp8_tensor, presets::fp8_token, presets::fp8_group128, presets::fp8_block128}) {
      EXPECT_THAT(run_quantize(device(), {scheme, shape, filled(shape, 1)}).data, Each(0x7E));
    }
  }
}

TEST_P(Memory, TheLastColumnOfAnOddWidthCounts) {
  for (const int64_t columns : {1368, 3421}) {
    std::vector<float> values(3 * columns, 1);
    for (int row = 1; row <= 3; ++row) values[row * columns - 1] = 448;
    const Result q =
        run_quantize(device(), {presets::fp8_token, {3, columns}, Values::of(DType::bf16, values)});
    EXPECT_THAT(q.scales(), ElementsAre(1, 1, 1));
  }
}

TEST_P(Memory, AlignmentAndRowStrideChangeNoByte) {
  Random random(1);
  for (const presets::Named& preset : presets::all_with_zero_points()) {
    const Case dense{preset.scheme, {4, 512}, random.values(DType::bf16, 2048, false)};
    const Result expected = run_quantize(device(), dense);
    for (const auto& [x, codes] :
         {std::pair<Placement, Placement>{{1, 0}, {}}, {{}, {1, 0}}, {{1536, 1600}, {}}, {{}, {0, 3}}}) {
      Case placed = dense;
      placed.x_placement = x;
      placed.code_placement = codes;
      EXPECT_TRUE(same_bytes(run_quantize(device(), placed), expected)) << preset.name;
    }
  }
}

TEST_P(Memory, EmptyTensorsHaveWhatScalesTheyShould) {
  for (const presets::Named& preset : presets::all_with_zero_points()) {
    for (const Dims& shape : {Dims{0, 4096}, Dims{3, 0}, Dims{2, 0, 64}}) {
      const Result q = run_quantize(device(), {preset.scheme, shape, filled(shape, 0)});
      const bool per_token = preset.scheme.block == Block::token() && shape.back() == 0;
      const size_t scales = preset.scheme.block == Block::tensor() ? 1 : 3 * size_t{per_token};
      EXPECT_EQ(q.scales(), std::vector<float>(scales, 0x1p-126F)) << preset.name;
      EXPECT_EQ(floats_of(DType::fp32, q.global_scale),
                std::vector<float>(preset.scheme.two_level(), 0x1p-126F));
      EXPECT_THAT(run_dequantize(device(), q, DType::bf16), IsEmpty());
    }
  }
}

TEST_P(Memory, TiledPaddingIsZeroed) {
  Scheme scheme = presets::nvfp4;
  scheme.scale_layout = ScaleLayout::tiled_128x4;
  const Result q = run_quantize(device(), {scheme, {1, 80}, filled({1, 80}, 1)});
  EXPECT_EQ(std::ranges::count(q.scale, 0), 1019);
  for (const int offset : {0, 1, 2, 3, 512}) EXPECT_EQ(q.scale.at(offset), 0x7E);
}

TEST_P(Memory, AlignedColumnsKeepTheirGaps) {
  Scheme scheme = presets::fp8_group128;
  scheme.scale_layout = ScaleLayout::column_major_aligned;
  const float gap = floats_of(DType::fp32, Bytes(4, kPoison))[0];
  EXPECT_THAT(run_quantize(device(), {scheme, {2, 256}, filled({2, 256}, 448)}).scales(),
              ElementsAre(1, 1, gap, gap, 1, 1));
}

TEST_P(Memory, RowsPastNumRowsAreLeftAlone) {
  std::vector<float> values(size_t{3} * 64, 1);
  values.resize(size_t{4} * 64, NAN);
  const Result q = run_quantize(
      device(),
      {.scheme = presets::fp8_tensor, .shape = {4, 64}, .x = Values::of(DType::bf16, values), .num_rows = 3});
  EXPECT_THAT(q.scales(), ElementsAre(1.0F / 448));
  for (size_t i = 0; i < q.data.size(); ++i) ASSERT_EQ(q.data[i], i / 64 < 3 ? 0x7E : kPoison) << i;
}

TEST_P(Memory, RowsMayLieMoreThan32BitsApartOrBackwards) {
  constexpr int64_t kStride = int64_t{1} << 30;
  constexpr int64_t kColumns = 1024;
  constexpr size_t kSize = 2 * (2 * kStride + kColumns);
  // Not a Buffer: only three pages of this are ever touched.
  const std::shared_ptr<std::byte> memory =
      device().is_gpu()
          ? support::gpu::allocate(device().index, kSize, 0, kSize)
          : std::shared_ptr<std::byte>(new std::byte[kSize], std::default_delete<std::byte[]>());
  const auto row_at = [&](int row) { return memory.get() + 2 * kStride * row; };
  for (int row = 0; row < 3; ++row) {
    const Bytes values = filled({kColumns}, std::ldexp(448.0F, row)).bytes;
    if (device().is_gpu()) {
      support::gpu::copy(row_at(row), values.data(), values.size());
    } else {
      std::ranges::copy(values, reinterpret_cast<uint8_t*>(row_at(row)));
    }
  }

  const QuantizedLayout layout = quantized_layout({3, kColumns}, presets::fp8_token);
  const Buffer data(device(), layout.data.bytes());
  const Buffer scale(device(), layout.scale.bytes());
  const QuantizedView q = layout.view({data.data(), scale.data()});
  require(quantize({device()}, TensorView{row_at(0), DType::bf16, layout.shape, {kStride, 1}}, q));
  EXPECT_THAT(floats_of(DType::fp32, scale.read()), ElementsAre(1, 2, 4));
  require(quantize({device()}, TensorView{row_at(2), DType::bf16, layout.shape, {-kStride, 1}}, q));
  EXPECT_THAT(floats_of(DType::fp32, scale.read()), ElementsAre(4, 2, 1));
  EXPECT_THAT(data.read(), Each(0x7E));
}

TEST(Reference, IgnoresAndRestoresTheThreadsRoundingMode) {
  const Case call{presets::int8_token, {4, 512}, Random(2).values(DType::fp32, 2048, false)};
  const Result expected = run_quantize(Device::cpu(), call);
  std::fesetround(FE_UPWARD);
  const Result actual = run_quantize(Device::cpu(), call);
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(same_bytes(actual, expected));
}

}  // namespace
}  // namespace narrowcast::test
