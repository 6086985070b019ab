// A prepacked weight as operators pass it: its bytes, and its shape tensor.
#pragma once

#include <span>

#include "narrowcast/narrowcast.hpp"
#include "python/csrc/errors.hpp"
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
