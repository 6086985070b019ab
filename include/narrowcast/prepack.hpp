// A weight reordered for products with 16-bit activations. The order may change from release to release, so
// store what `unpack` gives, and never these bytes.
#pragma once

#include <cstddef>
#include <span>

#include "narrowcast/context.hpp"
#include "narrowcast/quantized.hpp"
#include "narrowcast/status.hpp"

namespace narrowcast {

struct PrepackedView {
  Scheme scheme{};
  Dims shape{};                      // [..., N, K]
  DType offset_dtype = DType::none;  // of the weight's offset, if it has one
  std::span<std::byte> memory{};     // of prepacked_size bytes, from a multiple of 16
};

// Codes and scales, with N padded to a multiple of 64 and K to one of 128. `memory` is not read.
// Zero for a shape that `prepack` refuses.
size_t prepacked_size(const PrepackedView& view);

// Whether a device has kernels for the prepacked form. Elsewhere it works, but slower than the plain one.
bool prepack_helps(const DeviceFacts& facts, const Scheme& scheme, DType offset_dtype = DType::none);

Status prepack(const Context& context, const QuantizedView& w, const PrepackedView& out);

// Gives back every code and scale exactly. `out` may have any scale layout that is not tiled.
Status unpack(const Context& context, const PrepackedView& w, const QuantizedView& out);

}  // namespace narrowcast
