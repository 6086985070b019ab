#include "bench/workload.hpp"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "api/geometry.hpp"
#include "bench/floor.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::bench {
namespace {

using support::Buffer;
using support::Bytes;
using support::require;
using Kind = Operation::Kind;
using problem::Prologue;

constexpr size_t kChainBytes = size_t{4} << 30;
constexpr size_t kMaxCalls = 128;
constexpr int64_t kSampleRows = 128;

// A static scale and a global scale that suit normal values.
float given_value(Kind kind, const Scheme& scheme) {
  return 5 / formats::code_max(scheme) / (kind == Kind::given_global_scale ? 448.0F : 1.0F);
}

QuantizeOptions options_for(Kind kind, const void* given) {
  const TensorView one = TensorView::contiguous(given, DType::fp32, {1});
  if (kind == Kind::given_scale) return {.scale = one};
  return kind == Kind::given_global_scale ? QuantizeOptions{.global_scale = one} : QuantizeOptions{};
}

QuantizedLayout checked_layout(Shape shape, const Operation& operation) {
  const Scheme& scheme = operation.scheme;
  if (operation.prologue == Prologue::gate) {
    if (shape.columns % 2 != 0) throw std::runtime_error("a gate needs an even number of columns");
    shape.columns /= 2;
  }
  require(validate({shape.rows, shape.columns}, scheme));
  return quantized_layout({shape.rows, shape.columns}, scheme);
}

}  // namespace

Workload::Workload(Device device, Operation operation, Shape shape, DType dtype)
    : device_(device),
      operation_(std::move(operation)),
      dtype_(dtype),
      layout_(checked_layout(shape, operation_)),
      value_bytes_(shape.rows * shape.columns * size_of(dtype)),
      copies_(Rotation::copies_for(value_bytes_)),
      values_(device, value_bytes_ + shape.rows * operation_.gap * size_of(dtype), copies_),
      codes_(device, layout_.data.bytes() * (operation_.prologue == Prologue::gate ? 2 : 1),
             copies_),  // for the floor
      scales_(device, layout_.scale.bytes(), copies_),
      global_scale_(device, sizeof(float)),
      workspace_(device, quantize_workspace_size(values(0), operation_.scheme)) {
  if (device.is_gpu()) stream_ = support::gpu::make_stream();
  const float given = given_value(operation_.kind, operation_.scheme);
  given_ = Buffer(device, {reinterpret_cast<const uint8_t*>(&given), sizeof(given)});
  fill_values();
  if (operation_.prologue != Prologue::none) {
    weight_ = Buffer(device, shape.columns * size_of(dtype));
    fill_with_normal_values(weight_, dtype, 77);
    y_ = Buffer(device, value_bytes_);
  }
  if (operation_.kind != Kind::dequantize) return;
  const plan::Choices choices;
  for (size_t copy = 0; copy < copies_; ++copy)
    require(quantize(context(choices), values(copy), quantized(copy)));
}

void Workload::fill_values() {
  const std::span<const uint8_t> pattern(normal_values(dtype_));
  fill_with_normal_values(values_.buffer, dtype_);
  const auto count = static_cast<int64_t>(std::min(pattern.size(), value_bytes_)) / size_of(dtype_);
  require(amax({}, TensorView::contiguous(pattern.data(), dtype_, {count}), Block::tensor(),
               TensorView::contiguous(&amax_, DType::fp32, {1})));
}

Context Workload::context(const plan::Choices& choices) const {
  return {.device = device_, .stream = stream_.get(), .workspace = workspace_.span(), .choices = &choices};
}

TensorView Workload::values(size_t copy) const {
  const int64_t columns = layout_.shape[1] * (operation_.prologue == Prologue::gate ? 2 : 1);
  return {values_.at(copy), dtype_, {layout_.shape[0], columns}, {columns + operation_.gap, 1}};
}

QuantizedView Workload::quantized(size_t copy) const {
  return layout_.view(
      {.data = codes_.at(copy), .scale = scales_.at(copy), .global_scale = global_scale_.data()});
}

void Workload::run(const plan::Choices& choices, size_t copy, const TensorView& y) const {
  if (operation_.kind == Kind::dequantize)
    return require(dequantize(context(choices), quantized(copy), values(copy)));
  const QuantizeOptions options = options_for(operation_.kind, given_.data());
  if (operation_.prologue == Prologue::gate)
    return require(gated_quantize(context(choices), values(copy), quantized(copy), {.y_out = y}, options));
  if (operation_.prologue == Prologue::none)
    return require(quantize(context(choices), values(copy), quantized(copy), options));
  const TensorView weight = TensorView::contiguous(weight_.data(), dtype_, {layout_.shape[1]});
  require(rms_norm_quantize(context(choices), values(copy), weight, quantized(copy), {.y_out = y}, options));
}

size_t Workload::bytes_moved() const { return value_bytes_ + layout_.data.bytes() + layout_.scale.bytes(); }

void Workload::check(const plan::Choices& choices) const {
  // The call that is timed asks for no y, and may take another kernel.
  if (operation_.prologue != Prologue::none)
    run(choices, 0, TensorView::contiguous(y_.data(), dtype_, layout_.shape));
  if (operation_.kind == Kind::dequantize) {
    values_.buffer.poison(0, value_bytes_ + layout_.shape[0] * operation_.gap * size_of(dtype_));
  } else {
    codes_.buffer.poison(0, layout_.data.bytes());
    scales_.buffer.poison(0, layout_.scale.bytes());
  }
  run(choices, 0);
  const Bytes scales = scales_.buffer.read(0, layout_.scale.bytes());
  const int64_t rows = layout_.shape[0];
  const int64_t last_band = (rows - 1) / kSampleRows;
  for (int64_t band = last_band; band >= 0; band -= std::max<int64_t>(last_band / 2, 1)) {
    check_rows(band * kSampleRows, std::min(kSampleRows, rows - band * kSampleRows), scales);
  }
}

void Workload::check_rows(int64_t first, int64_t count, const Bytes& scales) const {
  const Scheme& scheme = operation_.scheme;
  const QuantizedLayout layout = quantized_layout({count, layout_.shape[1]}, scheme);
  const size_t code_row = layout.data.shape[1];
  const bool fused = operation_.prologue != Prologue::none;
  const int64_t pitch = layout.shape[1] + (fused ? 0 : operation_.gap);
  const size_t pitch_bytes = pitch * size_of(dtype_);
  const Bytes device_values = (fused ? y_ : values_.buffer).read(first * pitch_bytes, count * pitch_bytes);
  const Bytes device_codes = codes_.buffer.read(first * code_row, count * code_row);
  const Bytes device_global_scale = global_scale_.read();

  Bytes device_scales(layout.scale.bytes());
  const api::Geometry whole(layout_.shape, scheme);
  const formats::ScaleGrid grid = api::Geometry(layout.shape, scheme).scale_grid;
  const uint32_t first_row = whole.blocks.scale_of({static_cast<uint32_t>(first), 0}).row;
  const size_t size = size_of(layout.scale.dtype);
  for (uint32_t row = 0; row < grid.rows; ++row) {
    for (uint32_t column = 0; column < grid.columns; ++column) {
      std::memcpy(&device_scales[size * grid.offset({row, column})],
                  &scales[size * whole.scale_grid.offset({first_row + row, column})], size);
    }
  }

  // The reference overwrites these copies of whatever the device wrote.
  Bytes host_values = device_values;
  Bytes host_codes = device_codes;
  Bytes host_scales = device_scales;
  Bytes host_global_scale = device_global_scale;
  const TensorView x{host_values.data(), dtype_, layout.shape, {pitch, 1}};
  const QuantizedView q =
      layout.view({host_codes.data(), host_scales.data(), nullptr, host_global_scale.data()});
  if (operation_.kind == Kind::dequantize) {
    require(dequantize({}, q, x));
  } else {
    const float given = given_value(operation_.kind, scheme);
    QuantizeOptions options = options_for(operation_.kind, &given);
    if (operation_.kind == Kind::quantize && (scheme.block == Block::tensor() || scheme.two_level())) {
      options.amax = TensorView::contiguous(&amax_, DType::fp32, {1});
    }
    require(quantize({}, x, q, options));
  }
  if (host_values != device_values || host_codes != device_codes || host_scales != device_scales ||
      host_global_scale != device_global_scale) {
    throw std::runtime_error("the result differs from the reference's in the rows from " +
                             std::to_string(first));
  }
}

double Workload::median_time(const std::function<void(size_t)>& call) const {
  const size_t chain_bytes = device_.is_gpu() ? kChainBytes : size_t{4} << 20;
  const size_t calls = std::clamp<size_t>(chain_bytes / value_bytes_, device_.is_gpu() ? 4 : 1, kMaxCalls);
  return bench::median_time(stream_, calls, call);
}

double Workload::time(const plan::Choices& choices) const {
  return median_time([&](size_t copy) { run(choices, copy); });
}

double Workload::floor_time(bool plain_launch) {
  if (floor_time_) return *floor_time_;
  const plan::Choices choices{.plain_launch = plain_launch};
  const bool writes_values = operation_.kind == Kind::dequantize;
  const auto code_bytes =
      static_cast<uint32_t>(2 * formats::code_bits(operation_.scheme.format) / size_of(dtype_));
  floor_time_ = median_time([&](size_t copy) {
    run_floor(context(choices),
              {values_.at(copy), codes_.at(copy), (value_bytes_ + 15) / 16, code_bytes, writes_values});
  });
  return *floor_time_;
}

}  // namespace narrowcast::bench
