// A quantized tensor: codes, scales and the scheme that says what they mean.
#pragma once

#include <cstdint>

#include "narrowcast/scheme.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast {

// A weight [E, N, K] may have a per-tensor or global scale for each of its matrices, of shape [E]. Products,
// `prepack` and `unpack` take those.
struct QuantizedView {
  Scheme scheme{};
  Dims shape{};  // of the values; two 4-bit codes share a byte of `data`
  TensorView data{};
  TensorView scale{};
  TensorView zero_point{};    // int32, laid out as the scales, where the scheme has one
  TensorView global_scale{};  // one fp32, where the scheme has two levels
  TensorView offset{};        // floats laid out as the scales: (code + offset) * scale; never written
};

// What to allocate. A part that the scheme lacks has DType::none and no bytes.
struct QuantizedLayout {
  Scheme scheme{};
  Dims shape{};
  TensorLayout data{};
  TensorLayout scale{};
  TensorLayout zero_point{};
  TensorLayout global_scale{};

  struct Buffers {
    void* data = nullptr;
    void* scale = nullptr;
    void* zero_point = nullptr;
    void* global_scale = nullptr;
  };

  QuantizedView view(const Buffers& buffers) const {
    return {scheme,
            shape,
            data.view(buffers.data),
            scale.view(buffers.scale),
            zero_point.view(buffers.zero_point),
            global_scale.view(buffers.global_scale)};
  }
};

// Refuses a shape that cannot be quantized with this scheme. Every operation does this too.
Status validate(const Dims& shape, const Scheme& scheme);

// Has no parts if `validate(shape, scheme)` fails; the operation that is given its view then says why.
QuantizedLayout quantized_layout(const Dims& shape, const Scheme& scheme);

}  // namespace narrowcast
