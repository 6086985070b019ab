// A prepacked weight as operators pass it: its bytes, and its shape tensor.
#pragma once

#include <span>
#include <vector>

#include "narrowcast/narrowcast.hpp"
#include "python/csrc/errors.hpp"
#include "python/csrc/quantized_arguments.hpp"
#include "python/csrc/scheme_code.hpp"
#include "python/csrc/tensors.hpp"

namespace narrowcast::python {

inline std::span<std::byte> prepacked_memory(const Call& call, const Tensor& bytes) {
  const TensorView view = call.view("the prepacked weight", bytes);
  if (view.dtype != DType::uint8 || view.shape.rank() != 1 || !view.has_rows())
    refuse("a prepacked weight must be contiguous bytes");
  return {static_cast<std::byte*>(view.data), static_cast<size_t>(view.shape[0])};
}

// A shape tensor is an empty tensor [..., N, K, 0] of the offset's type, or of uint8. It tells the compiler
// the weight's shape, which an operator's other arguments could only at a cost to every call.
inline PrepackedView prepacked_view(const Call& call, const Tensor& bytes, const Tensor& shape_tensor,
                                    int64_t scheme) {
  const std::span<std::byte> memory = prepacked_memory(call, bytes);
  const TensorView empty = call.view("the prepacked weight's shape tensor", shape_tensor);
  PrepackedView view{scheme_of(scheme), {}, empty.dtype == DType::uint8 ? DType::none : empty.dtype, memory};
  if (empty.shape.rank() > 0) view.shape = Dims(std::span(empty.shape.begin(), empty.shape.end() - 1));
  return view;
}

inline PrepackedView prepacked_view_of(const Factor& w) {
  return {w.view.scheme,
          w.view.shape,
          w.view.offset.dtype,
          {static_cast<std::byte*>(w.view.data.data), static_cast<size_t>(w.view.data.shape[0])}};
}

// Adds the codes and the scale to `parts`, and then any zero point, global scale and offset. If it is
// `stacked`, each matrix gets its own per-tensor or global scale.
inline QuantizedView unpacked_copy(Call& call, PrepackedView w, bool stacked, std::vector<Tensor>& parts) {
  w.scheme.scale_layout = ScaleLayout::row_major;
  QuantizedLayout layout = checked_layout(w.shape, w.scheme);
  if (stacked && w.scheme.block == Block::tensor())
    layout.scale.shape = layout.zero_point.shape = {w.shape[0]};
  if (stacked) layout.global_scale.shape = {w.shape[0]};
  const QuantizedView out{w.scheme,
                          w.shape,
                          call.allocate(layout.data, parts),
                          call.allocate(layout.scale, parts),
                          call.allocate(layout.zero_point, parts),
                          call.allocate(layout.global_scale, parts),
                          call.allocate({w.offset_dtype, layout.scale.shape, layout.scale.strides}, parts)};
  raise_on_error(unpack(call.context(), w, out));
  return out;
}

// Returns the bytes that `view` then refers to.
inline Tensor prepacked_copy(Call& call, const QuantizedView& w, PrepackedView& view) {
  view = {w.scheme, w.shape, w.offset.dtype};
  const size_t size = prepacked_size(view);
  const Tensor bytes = call.allocate({DType::uint8, {static_cast<int64_t>(size)}, {1}});
  view.memory = {static_cast<std::byte*>(bytes.data_ptr()), size};
  raise_on_error(prepack(call.context(), w, view));
  return bytes;
}

}  // namespace narrowcast::python
