#include "bench/operand.hpp"

#include <utility>

#include "api/geometry.hpp"
#include "narrowcast/formats/element.hpp"

namespace narrowcast::bench {

using support::Buffer;
using support::require;

bool prepacks(Device device, const Product& product) {
  DeviceFacts facts;
  return (!product.a || formats::is_packed(product.w.format)) && device.is_gpu() &&
         gpu_facts(device.index, facts).ok() && prepack_helps(facts, product.w);
}

Buffer normal_buffer(Device device, DType dtype, int64_t first, const Dims& shape) {
  require(validate(shape, Scheme{}));
  Buffer buffer(device, api::element_count(shape) * size_of(dtype));
  fill_with_normal_values(buffer, dtype, first);
  return buffer;
}

Operand::Operand(Device device, const std::optional<Scheme>& scheme, DType dtype, const Dims& shape,
                 int64_t first_row, size_t copies, bool prepacked)
    : Operand(device, scheme, dtype, shape, normal_buffer(device, dtype, first_row * shape.back(), shape),
              copies, prepacked) {}

Operand::Operand(Device device, const std::optional<Scheme>& scheme, DType dtype, const Dims& shape,
                 const Buffer& values, size_t copies, bool prepacked) {
  require(validate(shape, scheme.value_or(Scheme{})));
  layout_ = scheme ? quantized_layout(shape, *scheme)
                   : QuantizedLayout{.data = {dtype, shape, contiguous_strides(shape)}};
  codes_ = Rotation(device, layout_.data.bytes(), copies);
  if (scheme) {
    scales_ = Rotation(device, layout_.scale.bytes(), copies);
    zero_points_ = Rotation(device, layout_.zero_point.bytes(), copies);
    global_scale_ = Buffer(device, sizeof(float));
    // A given amax makes a slice's codes those of the whole.
    const float amax = 5;
    const Buffer given(device, {reinterpret_cast<const uint8_t*>(&amax), sizeof(amax)});
    QuantizeOptions options;
    if (scheme->block == Block::tensor() || scheme->two_level())
      options.amax = TensorView::contiguous(given.data(), DType::fp32, {1});
    require(
        quantize({.device = device}, TensorView::contiguous(values.data(), dtype, shape), view(0), options));
    scales_.repeat_first();
    if (scheme->zero_point) zero_points_.repeat_first();
  } else {
    codes_.buffer.write(values.read());
  }
  codes_.repeat_first();
  if (!prepacked) return;
  packed_ = PrepackedView{layout_.scheme, shape};
  const size_t bytes = prepacked_size(*packed_);
  Rotation memory(device, bytes, copies);
  packed_->memory = {memory.at(0), bytes};
  require(prepack({.device = device}, view(0), *packed_));
  memory.repeat_first();
  codes_ = std::move(memory);
}

QuantizedView Operand::view(size_t call) const {
  return layout_.view({codes_.at(call), scales_.at(call), zero_points_.at(call), global_scale_.data()});
}

Factor Operand::at(size_t call) const {
  if (std::optional<PrepackedView> copy = packed_) {
    copy->memory = {codes_.at(call), copy->memory.size()};
    return *copy;
  }
  return layout_.scale.dtype == DType::none ? Factor(layout_.data.view(codes_.at(call))) : Factor(view(call));
}

}  // namespace narrowcast::bench
