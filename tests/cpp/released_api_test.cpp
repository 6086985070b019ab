// A program written against the public headers of release 0.1. Every later release must compile and pass it
// as it is, so add cases but never adapt one. It includes nothing of the project's but those headers.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <type_traits>
#include <utility>
#include <vector>

#include "narrowcast/activation.hpp"
#include "narrowcast/context.hpp"
#include "narrowcast/linear.hpp"
#include "narrowcast/narrowcast.hpp"
#include "narrowcast/operations.hpp"
#include "narrowcast/prepack.hpp"
#include "narrowcast/quantized.hpp"
#include "narrowcast/scheme.hpp"
#include "narrowcast/status.hpp"
#include "narrowcast/tensor.hpp"
#include "narrowcast/tuning.hpp"

namespace {

namespace nc = narrowcast;
using Floats = std::vector<float>;
using Codes = std::vector<int8_t>;
using Bytes = std::vector<uint8_t>;

const nc::Context kCpu{};

testing::AssertionResult succeeds(const nc::Status& status) {
  return status.ok() ? testing::AssertionSuccess() : testing::AssertionFailure() << status.message();
}

nc::TensorView fp32(const Floats& values, const nc::Dims& shape) {
  return nc::TensorView::contiguous(values.data(), nc::DType::fp32, shape);
}

nc::TensorView int8(const Codes& codes, const nc::Dims& shape) {
  return nc::TensorView::contiguous(codes.data(), nc::DType::int8, shape);
}

// Owns the memory of a quantized tensor of up to 64 bytes of codes and 16 scales.
struct Owned {
  Owned(const nc::Dims& shape, const nc::Scheme& scheme) : layout(nc::quantized_layout(shape, scheme)) {}

  nc::QuantizedView view() {
    return layout.view({data.data(), scale.data(), zero_point.data(), &global_scale});
  }
  Codes codes() const { return {data.begin(), data.begin() + layout.data.bytes()}; }
  Floats scales() const { return {scale.begin(), scale.begin() + layout.scale.bytes() / sizeof(float)}; }

  Floats values() {
    Floats out(layout.shape[0] * layout.shape[1]);
    EXPECT_TRUE(succeeds(nc::dequantize(kCpu, view(), fp32(out, layout.shape))));
    return out;
  }

  nc::QuantizedLayout layout;
  std::array<int8_t, 64> data{};
  std::array<float, 16> scale{};
  std::array<int32_t, 16> zero_point{};
  float global_scale = 0;
};

Owned quantized(const Floats& x, const nc::Dims& shape, const nc::Scheme& scheme,
                const nc::QuantizeOptions& options = {}) {
  Owned q(shape, scheme);
  EXPECT_TRUE(succeeds(nc::quantize(kCpu, fp32(x, shape), q.view(), options)));
  return q;
}

// The enumerators count from zero in the order given, and have the names given.
template <typename Enum>
void expect_enumerators(std::initializer_list<std::pair<Enum, std::string_view>> enumerators) {
  static_assert(std::is_same_v<std::underlying_type_t<Enum>, uint8_t>);
  int number = 0;
  for (const auto& [enumerator, text] : enumerators) {
    EXPECT_EQ(static_cast<int>(enumerator), number++) << text;
    EXPECT_EQ(nc::name(enumerator), text);
  }
}

TEST(ReleasedApi, EnumeratorsKeepTheirNumbersAndNames) {
  expect_enumerators<nc::Activation>({{nc::Activation::identity, "identity"},
                                      {nc::Activation::relu, "relu"},
                                      {nc::Activation::gelu, "gelu"},
                                      {nc::Activation::gelu_tanh, "gelu_tanh"},
                                      {nc::Activation::silu, "silu"}});
  expect_enumerators<nc::Format>({{nc::Format::e4m3, "e4m3"},
                                  {nc::Format::e4m3fnuz, "e4m3fnuz"},
                                  {nc::Format::e5m2, "e5m2"},
                                  {nc::Format::int8, "int8"},
                                  {nc::Format::int4, "int4"},
                                  {nc::Format::e2m1, "e2m1"},
                                  {nc::Format::hif8, "hif8"}});
  expect_enumerators<nc::ScaleFormat>({{nc::ScaleFormat::fp32, "fp32"},
                                       {nc::ScaleFormat::bf16, "bf16"},
                                       {nc::ScaleFormat::fp16, "fp16"},
                                       {nc::ScaleFormat::e4m3, "e4m3"},
                                       {nc::ScaleFormat::e8m0, "e8m0"}});
  expect_enumerators<nc::Pow2>(
      {{nc::Pow2::none, "none"}, {nc::Pow2::up, "up"}, {nc::Pow2::floor, "floor"}, {nc::Pow2::even, "even"}});
  expect_enumerators<nc::Rounding>(
      {{nc::Rounding::nearest_even, "nearest_even"}, {nc::Rounding::toward_zero, "toward_zero"}});
  expect_enumerators<nc::ScaleLayout>({{nc::ScaleLayout::row_major, "row_major"},
                                       {nc::ScaleLayout::column_major, "column_major"},
                                       {nc::ScaleLayout::column_major_aligned, "column_major_aligned"},
                                       {nc::ScaleLayout::tiled_128x4, "tiled_128x4"},
                                       {nc::ScaleLayout::tiled_8x4, "tiled_8x4"},
                                       {nc::ScaleLayout::tiled_amd, "tiled_amd"}});
  expect_enumerators<nc::DType>({{nc::DType::none, "absent"},
                                 {nc::DType::fp32, "fp32"},
                                 {nc::DType::fp16, "fp16"},
                                 {nc::DType::bf16, "bf16"},
                                 {nc::DType::e4m3, "e4m3"},
                                 {nc::DType::e4m3fnuz, "e4m3fnuz"},
                                 {nc::DType::e5m2, "e5m2"},
                                 {nc::DType::e8m0, "e8m0"},
                                 {nc::DType::int8, "int8"},
                                 {nc::DType::uint8, "uint8"},
                                 {nc::DType::int32, "int32"}});
  EXPECT_EQ(nc::name(std::bit_cast<nc::Format>(uint8_t{255})), "");
}

template <auto... kEnumerators>
constexpr bool counts_from_zero() {
  int number = 0;
  return ((static_cast<int>(kEnumerators) == number++) && ...);
}

using Kernel = nc::LinearPlan::Kernel;
static_assert(counts_from_zero<Kernel::portable, Kernel::wide, Kernel::narrow>());
static_assert(counts_from_zero<nc::Device::Kind::cpu, nc::Device::Kind::gpu>());
static_assert(counts_from_zero<nc::StatusCode::ok, nc::StatusCode::invalid_argument,
                               nc::StatusCode::unavailable, nc::StatusCode::device_error>());

// These are constant expressions, and programs may use them as such.
static_assert(nc::kMaxRank == 8);
static_assert(nc::size_of(nc::DType::none) == 0 && nc::size_of(nc::DType::e8m0) == 1 &&
              nc::size_of(nc::DType::bf16) == 2 && nc::size_of(nc::DType::int32) == 4);
static_assert(nc::Block{} == nc::Block::tensor() && nc::Block::tensor() == nc::Block{-1, -1});
static_assert(nc::Block::token() == nc::Block{1, -1} && nc::Block::tile() == nc::Block{128, 128});
static_assert(nc::Block::group(32) == nc::Block{.rows = 1, .columns = 32});
static_assert(nc::Device{} == nc::Device::cpu() && !nc::Device::cpu().is_gpu() &&
              nc::Device::gpu(0).is_gpu());
static_assert(nc::Device::gpu(2) == nc::Device{nc::Device::Kind::gpu, 2} &&
              nc::Device::gpu(2) == nc::Device{.kind = nc::Device::Kind::gpu, .index = 2});
static_assert(nc::Scheme{} == nc::presets::fp8_tensor);
static_assert(nc::presets::nvfp4.two_level() && !nc::presets::mxfp4.two_level());
static_assert(nc::Dims{2, 3}.rank() == 2 && nc::Dims{2, 3}[0] == 2 && nc::Dims{2, 3}.back() == 3);
static_assert(!nc::TensorView{}.present());
static_assert(nc::LinearPlan{} == nc::LinearPlan{Kernel::portable, 0, 0, 1});

nc::Status first_failure(nc::Status first, nc::Status second) {
  NC_RETURN_IF_ERROR(std::move(first));
  return second;
}

TEST(ReleasedApi, Status) {
  const nc::Status failure(nc::StatusCode::device_error, "refused");
  EXPECT_TRUE(nc::Status().ok());
  EXPECT_FALSE(failure.ok());
  EXPECT_EQ(first_failure(failure, {}).code(), nc::StatusCode::device_error);
  EXPECT_EQ(first_failure({}, failure).message(), "refused");
  EXPECT_EQ(nc::validate(nc::Scheme{.block = nc::Block::group(7)}).code(), nc::StatusCode::invalid_argument);
  EXPECT_EQ(nc::validate({4}, nc::presets::fp8_block128).code(), nc::StatusCode::invalid_argument);
  EXPECT_TRUE(succeeds(nc::validate({4, 4}, nc::presets::fp8_block128)));
}

TEST(ReleasedApi, ShapesAndViews) {
  const std::vector<int64_t> sizes{2, 3, 4};
  nc::Dims shape{std::span<const int64_t>(sizes)};
  EXPECT_TRUE(std::ranges::equal(shape, sizes));
  shape[0] = 5;
  shape.back() = 6;
  EXPECT_EQ(nc::contiguous_strides(shape), (nc::Dims{18, 6, 1}));
  EXPECT_TRUE(shape.valid());
  EXPECT_FALSE((nc::Dims{1, 1, 1, 1, 1, 1, 1, 1, 1}.valid()));

  Floats memory(8);
  const nc::TensorLayout layout{nc::DType::fp32, {2, 3}, {4, 1}};
  const nc::TensorLayout dense{.dtype = nc::DType::bf16, .shape = {2, 3}, .strides = {3, 1}};
  EXPECT_EQ(layout.bytes(), 28U);
  EXPECT_EQ(dense.bytes(), 12U);
  const nc::TensorView positional{memory.data(), nc::DType::fp32, {2, 3}, {4, 1}};
  const nc::TensorView designated{
      .data = memory.data(), .dtype = nc::DType::fp32, .shape = {2, 3}, .strides = {4, 1}};
  for (const nc::TensorView& view : {layout.view(memory.data()), positional, designated}) {
    EXPECT_EQ(view.data, memory.data());
    EXPECT_EQ(view.shape, layout.shape);
    EXPECT_EQ(view.strides, layout.strides);
    EXPECT_TRUE(view.present() && view.has_rows() && view.dtype == layout.dtype);
  }
  EXPECT_FALSE((nc::TensorView{memory.data(), nc::DType::fp32, {2, 3}, {1, 2}}.has_rows()));
}

TEST(ReleasedApi, SchemesAndPresets) {
  using nc::Block, nc::Format, nc::Pow2, nc::ScaleFormat;
  constexpr nc::Scheme kPositional{
      Format::int4, {1, 64}, ScaleFormat::fp16,         Pow2::up, nc::ScaleLayout::column_major, 7.5F,
      0.25F,        100.0F,  nc::Rounding::toward_zero, true};
  constexpr nc::Scheme kDesignated{.format = Format::int4,
                                   .block = Block::group(64),
                                   .scale_format = ScaleFormat::fp16,
                                   .pow2 = Pow2::up,
                                   .scale_layout = nc::ScaleLayout::column_major,
                                   .code_max = 7.5F,
                                   .min_scale = 0.25F,
                                   .amax_limit = 100.0F,
                                   .rounding = nc::Rounding::toward_zero,
                                   .zero_point = true};
  static_assert(kPositional == kDesignated);

  const auto expect_preset = [](std::string_view name, const nc::Scheme& constant,
                                const nc::Scheme& meaning) {
    const std::span<const nc::presets::Named> all = nc::presets::all();
    const auto found = std::ranges::find(all, name, &nc::presets::Named::name);
    ASSERT_NE(found, all.end()) << name;
    EXPECT_TRUE(found->scheme == meaning && constant == meaning) << name;
    EXPECT_TRUE(succeeds(nc::validate(constant)));
  };
  expect_preset("fp8_tensor", nc::presets::fp8_tensor, {Format::e4m3, {-1, -1}});
  expect_preset("fp8_token", nc::presets::fp8_token, {Format::e4m3, {1, -1}});
  expect_preset("fp8_group128", nc::presets::fp8_group128, {Format::e4m3, {1, 128}});
  expect_preset("fp8_block128", nc::presets::fp8_block128, {Format::e4m3, {128, 128}});
  expect_preset("int8_tensor", nc::presets::int8_tensor, {Format::int8, {-1, -1}});
  expect_preset("int8_token", nc::presets::int8_token, {Format::int8, {1, -1}});
  expect_preset("int8_group128", nc::presets::int8_group128, {Format::int8, {1, 128}});
  expect_preset("int4_group128", nc::presets::int4_group128, {Format::int4, {1, 128}});
  expect_preset("hif8_token", nc::presets::hif8_token, {Format::hif8, {1, -1}});
  expect_preset("nvfp4", nc::presets::nvfp4, {Format::e2m1, {1, 16}, ScaleFormat::e4m3});
  expect_preset("mxfp4", nc::presets::mxfp4, {Format::e2m1, {1, 32}, ScaleFormat::e8m0, Pow2::up});
  expect_preset("mxfp8", nc::presets::mxfp8, {Format::e4m3, {1, 32}, ScaleFormat::e8m0, Pow2::up});

  const nc::presets::Named mine{"mine", kPositional};
  const auto& [name, scheme] = mine;
  EXPECT_TRUE(name == "mine" && scheme == kDesignated);
}

TEST(ReleasedApi, ALoopOverThePresetsNeedsNoZeroPoints) {
  const Floats x{3, -3, 0, 3};
  for (const auto& [name, scheme] : nc::presets::all()) {
    Owned owned({2, 2}, scheme);
    const nc::QuantizedView q = owned.layout.view(
        {.data = owned.data.data(), .scale = owned.scale.data(), .global_scale = &owned.global_scale});
    Floats out(4);
    EXPECT_TRUE(succeeds(nc::quantize(kCpu, fp32(x, {2, 2}), q))) << name;
    EXPECT_TRUE(succeeds(nc::dequantize(kCpu, q, fp32(out, {2, 2})))) << name;
    EXPECT_NEAR(out[1], -3, 0.25) << name;
  }
}

TEST(ReleasedApi, QuantizedLayoutsAndViews) {
  const nc::QuantizedLayout nvfp4 = nc::quantized_layout({3, 32}, nc::presets::nvfp4);
  EXPECT_TRUE(nvfp4.scheme == nc::presets::nvfp4 && nvfp4.shape == (nc::Dims{3, 32}));
  EXPECT_TRUE(nvfp4.data.dtype == nc::DType::uint8 && nvfp4.data.shape == (nc::Dims{3, 16}));
  EXPECT_TRUE(nvfp4.scale.dtype == nc::DType::e4m3 && nvfp4.scale.shape == (nc::Dims{3, 2}));
  EXPECT_EQ(nvfp4.zero_point.bytes(), 0U);
  EXPECT_EQ(nvfp4.global_scale.bytes(), 4U);

  const nc::TensorLayout one{nc::DType::int32, {1}, {1}};
  const nc::QuantizedLayout positional{nvfp4.scheme, nvfp4.shape, nvfp4.data,
                                       nvfp4.scale,  one,         nvfp4.global_scale};
  const nc::QuantizedLayout designated{.scheme = nvfp4.scheme,
                                       .shape = nvfp4.shape,
                                       .data = nvfp4.data,
                                       .scale = nvfp4.scale,
                                       .zero_point = one,
                                       .global_scale = nvfp4.global_scale};
  int a = 0;
  int b = 0;
  int c = 0;
  int d = 0;
  const nc::QuantizedLayout::Buffers buffers{.data = &a, .scale = &b, .zero_point = &c, .global_scale = &d};
  for (const nc::QuantizedView& view : {positional.view({&a, &b, &c, &d}), designated.view(buffers)}) {
    EXPECT_TRUE(view.data.data == &a && view.data.dtype == nc::DType::uint8);
    EXPECT_TRUE(view.scale.data == &b && view.scale.dtype == nc::DType::e4m3);
    EXPECT_TRUE(view.zero_point.data == &c && view.zero_point.dtype == nc::DType::int32);
    EXPECT_TRUE(view.global_scale.data == &d && view.global_scale.dtype == nc::DType::fp32);
    EXPECT_FALSE(view.offset.present());
  }
}

TEST(ReleasedApi, DequantizesAViewWithAnOffset) {
  const Codes codes{1, -3};
  const Floats scale{2};
  const Floats offset{0.5F};
  const nc::QuantizedView positional{
      nc::presets::int8_tensor, {1, 2}, int8(codes, {1, 2}), fp32(scale, {1}), {}, {}, fp32(offset, {1})};
  const nc::QuantizedView designated{.scheme = nc::presets::int8_tensor,
                                     .shape = {1, 2},
                                     .data = int8(codes, {1, 2}),
                                     .scale = fp32(scale, {1}),
                                     .zero_point = {},
                                     .global_scale = {},
                                     .offset = fp32(offset, {1})};
  for (const nc::QuantizedView& q : {positional, designated}) {
    Floats out(2);
    ASSERT_TRUE(succeeds(nc::dequantize(kCpu, q, fp32(out, {1, 2}))));
    EXPECT_EQ(out, (Floats{3, -5}));
  }
}

TEST(ReleasedApi, TheBuildAndItsDevices) {
  const nc::BuildInfo build = nc::build_info();
  if (build.backend != "simulator") {
    EXPECT_TRUE(build.backend == "cuda" || build.backend == "hip" || build.backend == "none");
    EXPECT_NE(build.version.find('.'), std::string_view::npos);
    EXPECT_EQ(build.architectures.empty(), build.backend == "none");
  }
  const nc::BuildInfo positional{"1.2", "cuda", "80 90a", 12};
  const nc::BuildInfo designated{
      .version = "1.2", .backend = "cuda", .architectures = "80 90a", .runtime_major = 12};
  for (const nc::BuildInfo& info : {positional, designated}) {
    EXPECT_TRUE(info.version == "1.2" && info.backend == "cuda");
    EXPECT_TRUE(info.architectures == "80 90a" && info.runtime_major == 12);
  }

  nc::DeviceFacts facts{.name = "untouched"};
  EXPECT_EQ(nc::gpu_facts(nc::gpu_count(), facts).code(), nc::StatusCode::unavailable);
  EXPECT_EQ(facts.name, "untouched");
}

TEST(ReleasedApi, DeviceFacts) {
  const nc::DeviceFacts positional{"H100", "sm_90", 132, 2048, 32, true, nc::Format::e4m3, true, true};
  const nc::DeviceFacts designated{.name = "H100",
                                   .architecture = "sm_90",
                                   .multiprocessors = 132,
                                   .threads_per_multiprocessor = 2048,
                                   .wave_size = 32,
                                   .dependent_launch = true,
                                   .native_fp8 = nc::Format::e4m3,
                                   .fp8_matrix = true,
                                   .hopper = true};
  for (const nc::DeviceFacts& facts : {positional, designated}) {
    EXPECT_TRUE(facts.name == "H100" && facts.architecture == "sm_90");
    EXPECT_TRUE(facts.multiprocessors == 132 && facts.threads_per_multiprocessor == 2048);
    EXPECT_TRUE(facts.wave_size == 32 && facts.dependent_launch && facts.fp8_matrix && facts.hopper);
    EXPECT_TRUE(facts.multiplies(nc::Format::e4m3) && facts.multiplies(nc::Format::e5m2));
    EXPECT_FALSE(facts.multiplies(nc::Format::e4m3fnuz));
    EXPECT_TRUE(nc::prepack_helps(facts, nc::presets::int4_group128));
    EXPECT_TRUE(nc::prepack_helps(facts, nc::presets::int8_token, nc::DType::fp16));
  }

  // The flags differ here, so that a change of their order shows.
  const nc::DeviceFacts amd{"MI300X", "gfx942", 304, 2048, 64, false, nc::Format::e4m3fnuz, true, false};
  EXPECT_TRUE(!amd.dependent_launch && amd.fp8_matrix && !amd.hopper);
  EXPECT_TRUE(amd.multiplies(nc::Format::e4m3fnuz) && !amd.multiplies(nc::Format::e5m2));
  EXPECT_FALSE(nc::DeviceFacts{}.hopper);
  EXPECT_FALSE(nc::prepack_helps(nc::DeviceFacts{}, nc::presets::int4_group128));
}

TEST(ReleasedApi, AContextLendsItsThreads) {
  static int calls = 0;
  const nc::ParallelFor backwards = [](int64_t count, int64_t /*grain*/,
                                       void (*body)(int64_t, int64_t, void*), void* state) {
    ++calls;
    for (int64_t end = count; end > 0; --end) body(end - 1, end, state);
  };
  std::array<std::byte, 16> workspace{};
  const nc::plan::Choices* const choices = nullptr;
  const nc::TuningTable table;
  const nc::Context positional{nc::Device::cpu(), nullptr, workspace, backwards, choices, &table};
  const nc::Context designated{.device = nc::Device::cpu(),
                               .stream = nullptr,
                               .workspace = workspace,
                               .parallel_for = backwards,
                               .choices = choices,
                               .tuning = &table};
  // A small tensor would stay on the calling thread.
  const nc::Dims shape{2, 1 << 17};
  Floats x(shape[0] * shape[1], 1);
  x.back() = -3;
  for (const nc::Context& context : {positional, designated}) {
    calls = 0;
    Floats largest(2);
    ASSERT_TRUE(succeeds(nc::amax(context, fp32(x, shape), nc::Block::token(), fp32(largest, {2, 1}))));
    EXPECT_EQ(largest, (Floats{1, 3}));
    EXPECT_GT(calls, 0);
    EXPECT_TRUE(context.workspace.size() == 16 && context.tuning == &table);
  }
}

TEST(ReleasedApi, EachQuantizeOptionInItsPlace) {
  const Floats x{8, -4, 2, 6};
  const Floats two{2};
  const Floats factors{1, 3};
  const Floats amax{508};
  const int32_t one = 1;
  const auto integer = nc::TensorView::contiguous(&one, nc::DType::int32, {1});
  const auto expect_codes = [&](const nc::Scheme& scheme, const nc::QuantizeOptions& positional,
                                const nc::QuantizeOptions& designated, const Codes& codes) {
    EXPECT_EQ(quantized(x, {2, 2}, scheme, positional).codes(), codes);
    EXPECT_EQ(quantized(x, {2, 2}, scheme, designated).codes(), codes);
  };
  expect_codes({.format = nc::Format::int8, .zero_point = true}, {fp32(two, {1}), integer},
               {.scale = fp32(two, {1}), .zero_point = integer}, {5, -1, 2, 4});
  expect_codes(nc::presets::int8_tensor, {{}, {}, {}, 0.5F}, {.scale_value = 0.5F}, {16, -8, 4, 12});
  expect_codes(nc::presets::int8_tensor, {{}, {}, {}, {}, fp32(amax, {1}), fp32(factors, {2}), integer},
               {.amax = fp32(amax, {1}), .channel_scale = fp32(factors, {2}), .num_rows = integer},
               {2, -3, 0, 0});

  for (const nc::QuantizeOptions& options :
       {nc::QuantizeOptions{{}, {}, fp32(two, {1})}, nc::QuantizeOptions{.global_scale = fp32(two, {1})}}) {
    Owned q = quantized({12, -3}, {1, 2}, nc::presets::nvfp4, options);
    EXPECT_EQ(q.global_scale, 2);
    EXPECT_EQ(q.values(), (Floats{12, -3}));
  }
}

TEST(ReleasedApi, WorkspaceSizes) {
  const auto x = nc::TensorView::contiguous(nullptr, nc::DType::bf16, {4096, 4096});
  const size_t enough = nc::quantize_workspace_size(x, nc::presets::fp8_tensor);
  EXPECT_GT(enough, 0U);
  EXPECT_LE(nc::quantize_workspace_size(x, nc::presets::fp8_tensor, {.scale_value = 1.0F}), enough);
  EXPECT_GT(nc::amax_workspace_size(x, nc::Block::tensor()), 0U);

  Owned asymmetric({2, 4}, {.format = nc::Format::int8, .block = nc::Block::token(), .zero_point = true});
  Owned w({2, 4}, nc::presets::int8_token);
  EXPECT_GT(nc::linear_workspace_size(asymmetric.view(), w.view()), 0U);
}

TEST(ReleasedApi, AmaxAndCast) {
  const Floats x{1, -2, 1000, 0.5F};
  Floats largest(2);
  ASSERT_TRUE(succeeds(nc::amax(kCpu, fp32(x, {2, 2}), nc::Block::token(), fp32(largest, {2, 1}))));
  EXPECT_EQ(largest, (Floats{2, 1000}));

  Bytes codes(4);
  const auto out = nc::TensorView::contiguous(codes.data(), nc::DType::e4m3, {4});
  ASSERT_TRUE(succeeds(nc::cast(kCpu, fp32(x, {4}), nc::Format::e4m3, out)));
  EXPECT_EQ(codes, (Bytes{0x38, 0xC0, 0x7E, 0x30}));
  for (const nc::CastOptions& options : {nc::CastOptions{false}, nc::CastOptions{.saturate = false}}) {
    codes[2] = 0;
    ASSERT_TRUE(succeeds(nc::cast(kCpu, fp32(x, {4}), nc::Format::e4m3, out, options)));
    EXPECT_EQ(codes[2], 0x7F);
  }
}

TEST(ReleasedApi, RewritesOfAQuantizedTensor) {
  const Floats x{448, -64, 2, 0};
  Owned fp8 = quantized(x, {1, 4}, nc::presets::fp8_tensor);
  Owned fnuz({1, 4}, nc::fnuz_scheme(nc::presets::fp8_tensor));
  ASSERT_TRUE(succeeds(nc::to_fnuz(kCpu, fp8.view(), fnuz.view())));
  EXPECT_EQ(fnuz.layout.scheme.format, nc::Format::e4m3fnuz);
  EXPECT_EQ(fnuz.scales(), Floats{2});
  EXPECT_EQ(fnuz.values(), x);

  Owned again({1, 4}, nc::presets::int8_tensor);
  ASSERT_TRUE(succeeds(nc::quantize(kCpu, fp8.view(), again.view())));
  EXPECT_EQ(again.codes(), (Codes{127, -18, 1, 0}));

  Owned rows({2, 32}, {nc::Format::int8, nc::Block::group(16)});
  Owned columns({2, 32}, {nc::Format::int8, nc::Block::group(16), {}, {}, nc::ScaleLayout::column_major});
  rows.scale = {1, 2, 3, 4};
  ASSERT_TRUE(succeeds(nc::with_layout(kCpu, rows.view(), columns.view())));
  EXPECT_EQ(columns.scales(), (Floats{1, 3, 2, 4}));
}

TEST(ReleasedApi, RmsNormQuantize) {
  const Floats x{1, -1};
  const Floats weight{2, 5};
  Floats residual(2);
  Floats y(2);
  const nc::RmsNormOptions positional{7, 2, fp32(residual, {1, 2}), fp32(y, {1, 2})};
  const nc::RmsNormOptions designated{
      .eps = 7, .weight_offset = 2, .residual = fp32(residual, {1, 2}), .y_out = fp32(y, {1, 2})};
  Owned q({1, 2}, nc::presets::int8_tensor);
  for (const nc::RmsNormOptions& norm : {positional, designated}) {
    // The sum is (3, -3), so the divisor is sqrt(9 + 7).
    residual[0] = 2;
    residual[1] = -2;
    ASSERT_TRUE(succeeds(nc::rms_norm_quantize(kCpu, fp32(x, {1, 2}), fp32(weight, {2}), q.view(), norm,
                                               {.scale_value = 0.25F})));
    EXPECT_EQ(residual, (Floats{3, -3}));
    EXPECT_EQ(y, (Floats{3, -5.25F}));
    EXPECT_EQ(q.codes(), (Codes{12, -21}));
  }
  Owned dynamic({1, 2}, nc::presets::int8_token);
  ASSERT_TRUE(succeeds(nc::rms_norm_quantize(kCpu, fp32(x, {1, 2}), fp32(weight, {2}), dynamic.view())));
  EXPECT_EQ(dynamic.codes(), (Codes{51, -127}));
  EXPECT_EQ(nc::RmsNormOptions{}.eps, 1e-6F);
}

TEST(ReleasedApi, GatedQuantize) {
  const Floats x{2, -1, 3, 5};
  Floats y(2);
  Owned q({1, 2}, nc::presets::int8_tensor);
  for (const nc::GateOptions& gate :
       {nc::GateOptions{nc::Activation::relu, fp32(y, {1, 2})},
        nc::GateOptions{.activation = nc::Activation::relu, .y_out = fp32(y, {1, 2})}}) {
    y[0] = 0;
    ASSERT_TRUE(succeeds(nc::gated_quantize(kCpu, fp32(x, {1, 4}), q.view(), gate, {.scale_value = 0.5F})));
    EXPECT_EQ(y, (Floats{6, 0}));
    EXPECT_EQ(q.codes(), (Codes{12, 0}));
  }
  // The default is SiLU, which makes y (5.285, -1.345).
  Owned dynamic({1, 2}, nc::presets::int8_token);
  ASSERT_TRUE(succeeds(nc::gated_quantize(kCpu, fp32(x, {1, 4}), dynamic.view())));
  EXPECT_EQ(dynamic.codes(), (Codes{127, -32}));
}

// a · gateᵀ is (5, -1), and a · upᵀ is (1, 2).
const Codes kA{1, 2};
const Codes kGate{1, 2, 1, -1};
const Codes kUp{1, 0, 0, 1};

TEST(ReleasedApi, Linear) {
  const nc::Factor a = int8(kA, {1, 2});
  Owned w = quantized({127, 2, 254, -4}, {2, 2}, nc::presets::int8_token);
  const nc::Factor weight = w.view();
  EXPECT_TRUE(a.plain && !a.prepacked && a.view.data.data == kA.data());
  EXPECT_TRUE(!weight.plain && !weight.prepacked && weight.view.scheme == nc::presets::int8_token);
  EXPECT_EQ(nc::linear_shape(a, weight), (nc::Dims{1, 2}));
  EXPECT_EQ(nc::linear_shape(a, int8(kGate, {1, 4})), nc::Dims{0});

  Floats out(2);
  ASSERT_TRUE(succeeds(nc::linear(kCpu, a, weight, fp32(out, {1, 2}))));
  EXPECT_EQ(out, (Floats{131, 246}));

  // Each activation, at -1.
  for (const auto& [activation, value] :
       {std::pair{nc::Activation::identity, -1.0}, std::pair{nc::Activation::relu, 0.0},
        std::pair{nc::Activation::gelu, -0.1586553}, std::pair{nc::Activation::gelu_tanh, -0.1588080},
        std::pair{nc::Activation::silu, -1 / (1 + std::numbers::e)}}) {
    ASSERT_TRUE(
        succeeds(nc::linear(kCpu, a, int8(kGate, {2, 2}), fp32(out, {1, 2}), {.activation = activation})));
    EXPECT_NEAR(out[1], value, 1e-6) << nc::name(activation);
  }
}

TEST(ReleasedApi, EachLinearOptionInItsPlace) {
  const Floats bias{2, 6};
  const Floats bias_up{1, -2};
  const Floats divisor{4};
  const Floats addend{-3};
  const auto expect_codes = [](const nc::LinearOptions& options, const Codes& codes) {
    Codes out(2);
    ASSERT_TRUE(succeeds(nc::gated_linear(kCpu, int8(kA, {1, 2}), int8(kGate, {2, 2}), int8(kUp, {2, 2}),
                                          int8(out, {1, 2}), options)));
    EXPECT_EQ(out, codes);
  };
  // The gate is (12, 4) and the other factor (4, 4).
  const nc::Activation relu = nc::Activation::relu;
  expect_codes({fp32(bias, {2}), relu, 2, true, fp32(bias_up, {2}), 3, fp32(divisor, {1}), fp32(addend, {1})},
               {9, 1});
  expect_codes({fp32(bias, {2}), relu, 2, false, fp32(bias_up, {2}), 3, {}, {}, 8, 1, std::nullopt}, {7, 3});
  expect_codes({.bias = fp32(bias, {2}),
                .activation = relu,
                .scale = 2,
                .fast_accum = true,
                .bias_up = fp32(bias_up, {2}),
                .scale_up = 3,
                .out_scale = fp32(divisor, {1}),
                .out_offset = {},
                .out_scale_value = 1,
                .out_offset_value = 1,
                .plan = std::nullopt},
               {13, 5});
  const nc::LinearPlan plan{Kernel::wide, 128, 256, 2};
  EXPECT_EQ((nc::LinearOptions{{}, relu, 1, false, {}, 1, {}, {}, 1, 0, plan}.plan), plan);

  Floats out(2);
  ASSERT_TRUE(succeeds(
      nc::gated_linear(kCpu, int8(kA, {1, 2}), int8(kGate, {2, 2}), int8(kUp, {2, 2}), fp32(out, {1, 2}))));
  EXPECT_NEAR(out[1], -2 / (1 + std::numbers::e), 1e-6);
}

TEST(ReleasedApi, PrepackedWeights) {
  Owned w = quantized({7, -2, 14, 4}, {2, 2}, nc::presets::int4_group128);
  nc::PrepackedView packed{.scheme = w.layout.scheme, .shape = {2, 2}, .offset_dtype = nc::DType::none};
  std::vector<std::byte> memory(nc::prepacked_size(packed));
  packed.memory = memory;
  ASSERT_TRUE(succeeds(nc::prepack(kCpu, w.view(), packed)));
  EXPECT_TRUE(nc::Factor(packed).prepacked);

  const std::vector<uint16_t> one_and_two{0x3F80, 0x4000};
  const auto a = nc::TensorView::contiguous(one_and_two.data(), nc::DType::bf16, {1, 2});
  Floats out(2);
  ASSERT_TRUE(succeeds(nc::linear(kCpu, a, packed, fp32(out, {1, 2}))));
  EXPECT_EQ(out, (Floats{3, 22}));

  Owned back({2, 2}, w.layout.scheme);
  ASSERT_TRUE(succeeds(nc::unpack(kCpu, {w.layout.scheme, {2, 2}, nc::DType::none, memory}, back.view())));
  EXPECT_EQ(back.codes(), w.codes());
  EXPECT_EQ(back.scales(), (Floats{1, 2}));
}

TEST(ReleasedApi, ASurveyChecksItsArguments) {
  const nc::Factor a = int8(kA, {1, 2});
  const nc::Factor gate = int8(kGate, {2, 2});
  const nc::Factor up = int8(kUp, {2, 2});
  const Floats out(2);
  nc::LinearSurvey survey{.key = {}, .plans = {}};
  EXPECT_TRUE(succeeds(nc::survey_linear(kCpu, a, gate, &up, fp32(out, {1, 2}), {}, survey)));
  EXPECT_TRUE(survey.plans.empty());
  EXPECT_EQ(nc::survey_linear(kCpu, a, gate, nullptr, fp32(out, {2, 1}), {}, survey).code(),
            nc::StatusCode::invalid_argument);

  const nc::LinearSurvey positional{{"card", "types", 1, 2}, {nc::LinearPlan{}}};
  EXPECT_TRUE(positional.key.device == "card" && positional.plans.size() == 1);
}

TEST(ReleasedApi, PlansAndTuningTables) {
  const nc::LinearPlan portable{Kernel::portable, 64, 64};
  const nc::LinearPlan wide{Kernel::wide, 128, 256, 2};
  const nc::LinearPlan narrow{.kernel = Kernel::narrow, .tokens = 32, .channels = 64, .cluster = 4};
  for (const auto& [plan, text] : {std::pair{portable, "portable:64x64:1"}, std::pair{wide, "wide:128x256:2"},
                                   std::pair{narrow, "narrow:32x64:4"}}) {
    EXPECT_EQ(nc::name(plan), text);
    EXPECT_EQ(nc::parse_plan(text), plan);
  }
  EXPECT_EQ(nc::parse_plan("narrow"), std::nullopt);

  const nc::TuningKey key{"card", "types", 4096, 7168};
  const nc::TuningKey same{.device = "card", .types = "types", .n = 4096, .k = 7168};
  const nc::TuningKey deeper{"card", "types", 4096, 8192};
  EXPECT_TRUE(key == same && key < deeper);

  nc::TuningTable table;
  EXPECT_TRUE(table.empty());
  table.set(key, 1, 32, narrow);
  table.set(key, 16, 512, wide);
  EXPECT_FALSE(table.empty());
  EXPECT_EQ(table.find(same, 32), narrow);
  EXPECT_EQ(table.find(same, 33), wide);
  EXPECT_EQ(table.find(same, 513), std::nullopt);
  EXPECT_EQ(table.find(deeper, 1), std::nullopt);
}

}  // namespace
