#include "bench/workload.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "api/geometry.hpp"
#include "gpu/floor.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::bench {
namespace {

using support::Buffer;
using support::buffer_of;
using support::Bytes;
using support::require;
using Kind = Operation::Kind;
using Option = Operation::Option;
using problem::Prologue;

constexpr size_t kChainBytes = size_t{4} << 30;
constexpr size_t kMaxCalls = 128;
constexpr int64_t kSampleRows = 128;

// A static scale and a global scale that suit normal values.
float given_value(Kind kind, const Scheme& scheme) {
  return 5 / formats::code_max(scheme) / (kind == Kind::given_global_scale ? 448.0F : 1.0F);
}

QuantizeOptions options_for(const Operation& operation, const void* given, const void* factors,
                            int64_t columns) {
  const TensorView one = TensorView::contiguous(given, DType::fp32, {1});
  const TensorView by_column = TensorView::contiguous(factors, DType::fp32, {columns});
  QuantizeOptions options;
  if (operation.kind == Kind::given_scale) options.scale = one;
  if (operation.kind == Kind::given_global_scale) options.global_scale = one;
  if (operation.option == Option::smoothed) options.channel_scale = by_column;
  if (operation.option == Option::searched) options.importance = by_column;
  return options;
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
      zero_points_(device, layout_.zero_point.bytes(), copies_),
      column_factors_(shape.columns),
      global_scale_(device, sizeof(float)),
      workspace_(device, quantize_workspace_size(values(0), operation_.scheme)) {
  if (device.is_gpu()) stream_ = support::gpu::make_stream();
  const float given = given_value(operation_.kind, operation_.scheme);
  given_ = Buffer(device, {reinterpret_cast<const uint8_t*>(&given), sizeof(given)});
  fill_values();
  for (size_t i = 0; i < column_factors_.size(); ++i)
    column_factors_[i] = 0.25F * static_cast<float>(1 + i % 7);
  columns_ = buffer_of(device, column_factors_);
  if (operation_.option == Option::scattered) {
    std::vector<int32_t> slots(shape.rows);
    std::iota(slots.begin(), slots.end(), 0);
    slots_ = buffer_of(device, slots);
  }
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
  const Dims strides =
      operation_.option == Option::transposed ? Dims{1, layout_.shape[0]} : Dims{columns + operation_.gap, 1};
  return {values_.at(copy), dtype_, {layout_.shape[0], columns}, strides};
}

QuantizedView Workload::quantized(size_t copy) const {
  return layout_.view({codes_.at(copy), scales_.at(copy), zero_points_.at(copy), global_scale_.data()});
}

void Workload::run(const plan::Choices& choices, size_t copy, const TensorView& y) const {
  if (operation_.kind == Kind::dequantize)
    return require(dequantize(context(choices), quantized(copy), values(copy)));
  QuantizeOptions options = options_for(operation_, given_.data(), columns_.data(), layout_.shape[1]);
  if (operation_.option == Option::scattered)
    options.rows = RowSlots(reinterpret_cast<const int32_t*>(slots_.data()), {layout_.shape[0]});
  if (operation_.prologue == Prologue::gate)
    return require(gated_quantize(context(choices), values(copy), quantized(copy), {.y_out = y}, options));
  if (operation_.prologue == Prologue::none)
    return require(quantize(context(choices), values(copy), quantized(copy), options));
  const TensorView weight = TensorView::contiguous(weight_.data(), dtype_, {layout_.shape[1]});
  require(rms_norm_quantize(context(choices), values(copy), weight, quantized(copy), {.y_out = y}, options));
}

size_t Workload::bytes_moved() const {
  return value_bytes_ + layout_.data.bytes() + layout_.scale.bytes() + layout_.zero_point.bytes();
}

void Workload::check(const plan::Choices& choices) const {
  // The call that is timed asks for no y, and may take another kernel.
  if (operation_.prologue != Prologue::none)
    run(choices, 0, TensorView::contiguous(y_.data(), dtype_, layout_.shape));
  if (operation_.kind == Kind::dequantize) {
    values_.buffer.poison(0, value_bytes_ + layout_.shape[0] * operation_.gap * size_of(dtype_));
  } else {
    codes_.buffer.poison(0, layout_.data.bytes());
    scales_.buffer.poison(0, layout_.scale.bytes());
    zero_points_.buffer.poison(0, layout_.zero_point.bytes());
  }
  run(choices, 0);
  const int64_t rows = layout_.shape[0];
  const int64_t last_band = (rows - 1) / kSampleRows;
  for (int64_t band = last_band; band >= 0; band -= std::max<int64_t>(last_band / 2, 1))
    check_rows(band * kSampleRows, std::min(kSampleRows, rows - band * kSampleRows));
}

// The scales or zero points, of `size` bytes each, of the rows from `first` on.
Bytes Workload::read_band(const Rotation& part, int64_t first, const QuantizedLayout& band,
                          size_t size) const {
  if (size == 0) return {};
  const Bytes all = part.buffer.read(0, layout_.scale.bytes() / size_of(layout_.scale.dtype) * size);
  Bytes result(band.scale.bytes() / size_of(band.scale.dtype) * size);
  const api::Geometry whole(layout_.shape, band.scheme);
  const formats::ScaleGrid grid = api::Geometry(band.shape, band.scheme).scale_grid;
  const uint32_t first_row = whole.blocks.scale_of({static_cast<uint32_t>(first), 0}).row;
  for (uint32_t row = 0; row < grid.rows; ++row) {
    for (uint32_t column = 0; column < grid.columns; ++column) {
      std::memcpy(&result[size * grid.offset({row, column})],
                  &all[size * whole.scale_grid.offset({first_row + row, column})], size);
    }
  }
  return result;
}

void Workload::check_rows(int64_t first, int64_t count) const {
  const Scheme& scheme = operation_.scheme;
  const QuantizedLayout layout = quantized_layout({count, layout_.shape[1]}, scheme);
  const size_t code_row = layout.data.shape[1];
  const bool fused = operation_.prologue != Prologue::none;
  const Dims strides = fused ? contiguous_strides(layout.shape) : values(0).strides;
  const Bytes device_values =
      (fused ? y_ : values_.buffer)
          .read(first * strides[0] * size_of(dtype_), TensorLayout{dtype_, layout.shape, strides}.bytes());
  const Bytes device_codes = codes_.buffer.read(first * code_row, count * code_row);
  const Bytes device_global_scale = global_scale_.read();
  const Bytes device_scales = read_band(scales_, first, layout, size_of(layout.scale.dtype));
  const Bytes device_zero_points = read_band(zero_points_, first, layout, size_of(layout.zero_point.dtype));

  // The reference overwrites these copies of whatever the device wrote.
  Bytes host_values = device_values;
  Bytes host_codes = device_codes;
  Bytes host_scales = device_scales;
  Bytes host_zero_points = device_zero_points;
  Bytes host_global_scale = device_global_scale;
  const TensorView x{host_values.data(), dtype_, layout.shape, strides};
  const QuantizedView q =
      layout.view({host_codes.data(), host_scales.data(), host_zero_points.data(), host_global_scale.data()});
  if (operation_.kind == Kind::dequantize) {
    require(dequantize({}, q, x));
  } else {
    const float given = given_value(operation_.kind, scheme);
    QuantizeOptions options = options_for(operation_, &given, column_factors_.data(), layout.shape[1]);
    if (operation_.kind == Kind::quantize && (scheme.block == Block::tensor() || scheme.two_level())) {
      options.amax = TensorView::contiguous(&amax_, DType::fp32, {1});
    }
    require(quantize({}, x, q, options));
  }
  if (host_values != device_values || host_codes != device_codes || host_scales != device_scales ||
      host_zero_points != device_zero_points || host_global_scale != device_global_scale) {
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
    require(gpu::run_floor(context(choices), {values_.at(copy), codes_.at(copy), (value_bytes_ + 15) / 16,
                                              code_bytes, writes_values}));
  });
  return *floor_time_;
}

}  // namespace narrowcast::bench
