// Hands a product with many tokens to torch, on a card whose vendor's library beats our kernels there.
#pragma once

#include "narrowcast/narrowcast.hpp"
#include "python/csrc/tensors.hpp"

namespace narrowcast::python {

// Returns whether it has written `out`. It leaves any call that `linear` would refuse to `linear`.
bool multiply_by_library(Call& call, const Factor& a, const Factor& w, const TensorView& out,
                         const LinearOptions& options);

}  // namespace narrowcast::python
