// A refused call says why, and writes nothing.
#include <gmock/gmock.h>

#include <cmath>

#include "tests/cpp/harness.hpp"

namespace narrowcast::test {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;

std::string refusal(const Scheme& scheme) { return validate(scheme).message(); }

TEST(BadScheme, IsRefusedByName) {
  constexpr Format kInt8 = Format::int8;
  EXPECT_THAT(refusal({.block = {1, 48}}), HasSubstr("block is (1, 48)"));
  EXPECT_THAT(refusal({.block = {64, 64}}), HasSubstr("block is (64, 64)"));
  EXPECT_THAT(refusal({.format = static_cast<Format>(99)}), HasSubstr("enumeration"));  // NOLINT(*EnumCast*)
  EXPECT_THAT(refusal({.zero_point = true}), HasSubstr("zero_point needs an integer format"));
  EXPECT_THAT(refusal({.scale_format = ScaleFormat::e8m0}), HasSubstr("set pow2"));
  EXPECT_THAT(refusal({.format = kInt8, .pow2 = Pow2::even}), HasSubstr("pow2 even"));
  EXPECT_THAT(refusal({.format = Format::hif8, .pow2 = Pow2::even}), HasSubstr("pow2 even"));
  EXPECT_THAT(refusal({.rounding = Rounding::toward_zero}), HasSubstr("toward_zero"));
  EXPECT_THAT(refusal({.scale_layout = ScaleLayout::tiled_8x4}), HasSubstr("tiled_8x4 needs"));
  for (const float bad : {1.9F, 449.0F, NAN}) EXPECT_THAT(refusal({.code_max = bad}), HasSubstr("code_max"));
  for (const float bad : {0.0F, 0x1p-127F, -1.0F, INFINITY, NAN})
    EXPECT_THAT(refusal({.min_scale = bad}), HasSubstr("min_scale"));
  for (const float bad : {0.0F, -1.0F, NAN})
    EXPECT_THAT(refusal({.amax_limit = bad}), HasSubstr("amax_limit"));
  EXPECT_THAT(refusal({.format = kInt8, .pow2 = Pow2::up, .zero_point = true}), HasSubstr("with pow2"));
  EXPECT_THAT(refusal({.format = kInt8, .code_max = 100, .zero_point = true}), HasSubstr("with code_max"));
  EXPECT_THAT(refusal({.format = kInt8, .amax_limit = 1, .zero_point = true}), HasSubstr("with amax_limit"));
  EXPECT_THAT(refusal({.format = kInt8, .rounding = Rounding::toward_zero, .zero_point = true}),
              HasSubstr("toward_zero"));
  EXPECT_THAT(refusal({.format = kInt8, .scale_format = ScaleFormat::e4m3, .zero_point = true}),
              HasSubstr("scale_format"));
  EXPECT_EQ(refusal({.format = Format::int4, .code_max = 7.5}), "");
}

TEST(BadShape, IsRefusedWithTheLimit) {
  const auto message = [](const Dims& shape, const Scheme& scheme = presets::fp8_token) {
    const TensorView x{nullptr, DType::bf16, shape, shape};
    return quantize({}, x, quantized_layout(shape, scheme).view({})).message();
  };
  EXPECT_THAT(message({}), HasSubstr("no dimensions"));
  EXPECT_THAT(message({1, 1, 1, 1, 1, 1, 1, 1, 1}), HasSubstr("more than 8"));
  EXPECT_THAT(message({-1, 4}), HasSubstr("from 0 to"));
  EXPECT_THAT(message({int64_t{1} << 31}), HasSubstr("2^31"));
  EXPECT_THAT(message({65536, 65536, 1}), HasSubstr("2^31 rows"));
  EXPECT_THAT(message({128}, presets::fp8_block128), HasSubstr("two dimensions"));
}

TEST(BadDevice, IsRefusedWithTheRemedy) {
  DeviceFacts facts;
  const Status status = gpu_facts(gpu_count(), facts);
  EXPECT_EQ(status.code(), StatusCode::unavailable);
  EXPECT_THAT(status.message(), HasSubstr(gpu_count() > 0 ? "use an index from 0" : "build"));
}

// Starts from a call that is right, for each test to spoil.
class BadCall : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
    if (IsSkipped()) return;
    memory = Buffer(device(), 32768);
    context = {.device = device(), .workspace = memory.span().subspan(16384)};
    x = TensorView::contiguous(at(0), DType::bf16, {4, 64});
    use(presets::fp8_token);
  }

  std::byte* at(size_t offset) const { return memory.data() + offset; }
  void use(const Scheme& scheme) {
    q = quantized_layout(x.shape, scheme).view({at(1024), at(2048), at(4096), at(5120)});
  }
  TensorView spare(DType dtype, const Dims& shape) const {
    return TensorView::contiguous(at(8192), dtype, shape);
  }

  std::string refused(const Status& status) const {
    EXPECT_EQ(status.code(), StatusCode::invalid_argument);
    EXPECT_THAT(memory.read(), Each(kPoison));
    return status.message();
  }

  std::string refused(const QuantizeOptions& options = {}) const {
    return refused(quantize(context, x, q, options));
  }

  Buffer memory;
  Context context;
  TensorView x;
  QuantizedView q;
};

INSTANTIATE_TEST_SUITE_P(Devices, BadCall, ::testing::ValuesIn(all_devices()), device_name);

TEST_P(BadCall, Slots) {
  const QuantizeOptions options{.rows = RowSlots(reinterpret_cast<const int32_t*>(at(8192)), {4})};
  q = quantized_layout({2, 2, 2, 2, 64}, presets::fp8_token).view({at(1024), at(6144)});
  for (const Dims& strides :
       {Dims{2048, 512, 192, 64, 1}, Dims{512, 256, 96, 64, 1}, Dims{64, 32, 256, 128, 1},
        Dims{-512, 256, 128, 64, 1}, Dims{1024, 512, 256, 128, 2}}) {
    q.data.strides = strides;
    EXPECT_THAT(refused(options), HasSubstr("at most three must step through its rows, with no overlap"));
  }
  q.data.strides = {512, 256, 128, 64, 1};
  EXPECT_THAT(refused({.rows = RowSlots(reinterpret_cast<const int32_t*>(at(1088)), {4})}),
              HasSubstr("rows"));
  EXPECT_THAT(refused({.rows = RowSlots(static_cast<const int64_t*>(nullptr), {4})}),
              HasSubstr("rows is a null pointer"));
  EXPECT_THAT(refused(rms_norm_quantize(context, x, spare(DType::bf16, {64}), q, {}, options)),
              HasSubstr("belong to quantize"));
}

TEST_P(BadCall, Input) {
  const TensorView good = x;
  x.dtype = DType::int32;
  EXPECT_THAT(refused(), HasSubstr("x is int32; it must be fp32, fp16 or bf16"));
  x = good;
  x.strides = {2, 8};
  EXPECT_THAT(refused(), HasSubstr("last stride must be 1"));
  x = good;
  x.data = at(1);
  EXPECT_THAT(refused(), HasSubstr("x is misaligned"));
  x.data = nullptr;
  EXPECT_THAT(refused(), HasSubstr("x is a null pointer"));
}

TEST_P(BadCall, Outputs) {
  q.data.shape = {4, 32};
  EXPECT_THAT(refused(), AllOf(HasSubstr("out.data has shape [4, 32]"), HasSubstr("[4, 64]")));
  use(presets::fp8_token);
  q.data.strides = {32, 1};
  EXPECT_THAT(refused(), HasSubstr("its rows overlap"));
  use(presets::fp8_token);
  q.scale.dtype = DType::fp16;
  EXPECT_THAT(refused(), HasSubstr("out.scale is fp16; it must be fp32"));
  use(presets::mxfp4);
  q.scheme.scale_layout = ScaleLayout::column_major;
  EXPECT_THAT(refused(), HasSubstr("it must have strides [1, 4]"));
  q.scheme.scale_layout = ScaleLayout::tiled_128x4;
  EXPECT_THAT(refused(), HasSubstr("it must have shape [128, 4]"));
  use(presets::nvfp4);
  q.global_scale = {};
  EXPECT_THAT(refused(), HasSubstr("out.global_scale is absent"));
}

TEST_P(BadCall, Overlap) {
  q.data.data = at(511);
  EXPECT_THAT(refused(), HasSubstr("out.data overlaps x"));
  use(presets::fp8_token);
  q.scale.data = at(1024 + 252);
  EXPECT_THAT(refused(), HasSubstr("out.data overlaps out.scale"));
  use(presets::fp8_token);
  EXPECT_THAT(refused(dequantize(context, q, TensorView::contiguous(at(1000), DType::fp16, x.shape))),
              HasSubstr("out overlaps q.data"));
}

TEST_P(BadCall, InterleavedSlicesDoNotOverlap) {
  x.strides = {96, 1};
  q.data.strides = {192, 1};
  q.data.data = at(129);
  EXPECT_THAT(refused(), HasSubstr("overlaps"));
  q.data.data = at(128);
  EXPECT_EQ(quantize(context, x, q).message(), "");
}

TEST_P(BadCall, Options) {
  const TensorView one = spare(DType::fp32, {1});
  EXPECT_THAT(refused({.scale = one}), HasSubstr("scale has shape [1]; it must have shape [4, 1]"));
  EXPECT_THAT(refused({.scale_value = 1}), HasSubstr("per-tensor"));
  EXPECT_THAT(refused({.global_scale = one}), HasSubstr("the scheme has none"));
  EXPECT_THAT(refused({.zero_point = one}), HasSubstr("without scale"));
  EXPECT_THAT(refused({.scale = one, .amax = one}), HasSubstr("amax has no use"));
  EXPECT_THAT(refused({.channel_scale = spare(DType::fp32, {63})}), HasSubstr("[64]"));
  EXPECT_THAT(refused({.num_rows = one}), HasSubstr("num_rows is fp32; it must be int32"));
  use(presets::fp8_group128);
  EXPECT_THAT(refused({.amax = one}), HasSubstr("amax needs"));
  use(presets::nvfp4);
  EXPECT_THAT(refused({.scale = spare(DType::e4m3, {4, 4})}), HasSubstr("without global_scale"));
  use({.format = Format::int8, .zero_point = true});
  EXPECT_THAT(refused({.amax = one}), HasSubstr("zero_point cannot be combined with amax"));
  EXPECT_THAT(refused({.scale = one}), HasSubstr("without zero_point"));
}

TEST_P(BadCall, OtherOperations) {
  EXPECT_THAT(refused(cast(context, x, Format::int8, spare(DType::int8, x.shape), {false})),
              HasSubstr("saturate"));
  EXPECT_THAT(refused(amax(context, x, Block::token(), spare(DType::fp32, {3, 1}))), HasSubstr("[4, 1]"));
  EXPECT_THAT(refused(quantize(context, q, q)), HasSubstr("FP8 with one scale"));
  EXPECT_THAT(refused(to_fnuz(context, q, q)), HasSubstr("fnuz_scheme"));
  const QuantizedView fp8 = q;
  use(presets::int8_token);
  EXPECT_THAT(refused(to_fnuz(context, q, q)), HasSubstr("takes e4m3"));
  EXPECT_THAT(refused(with_layout(context, fp8, q)), HasSubstr("more than scale_layout"));
}

TEST_P(BadCall, OnlyAGpuNeedsTheWorkspace) {
  use(presets::fp8_tensor);
  context.workspace = context.workspace.first(quantize_workspace_size(x, q.scheme) - 1);
  if (device().is_gpu()) {
    EXPECT_THAT(refused(), HasSubstr("the workspace has"));
  } else {
    EXPECT_EQ(quantize(context, x, q).message(), "");
  }
}

}  // namespace
}  // namespace narrowcast::test
