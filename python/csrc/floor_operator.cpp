// The private operator by which `narrowcast bench` reaches the floor.
#include <torch/csrc/stable/library.h>

#include <stdexcept>

#include "gpu/floor.hpp"
#include "python/csrc/tensors.hpp"

namespace narrowcast::python {
namespace {

// Both are matrices of bytes, with a row for each unit.
void move_bytes(const Tensor& values, const Tensor& codes, bool writes_values) {
  Call call(values);
  const auto is_units = [&](const Tensor& tensor, int64_t width) {
    return call.view("codes", tensor).shape == Dims{values.numel() / 16, width} && tensor.is_contiguous() &&
           reinterpret_cast<uintptr_t>(tensor.data_ptr()) % width == 0;
  };
  if (values.numel() == 0 || !is_units(values, 16) ||
      !(is_units(codes, 2) || is_units(codes, 4) || is_units(codes, 8))) {
    throw std::invalid_argument("the floor needs aligned bytes: values [U, 16], and codes [U, 2, 4 or 8]");
  }
  call.finish(gpu::run_floor(call.context(), {.values = static_cast<std::byte*>(values.data_ptr()),
                                              .codes = static_cast<std::byte*>(codes.data_ptr()),
                                              .units = static_cast<uint64_t>(values.size(0)),
                                              .code_bytes = static_cast<uint32_t>(codes.size(1)),
                                              .writes_values = writes_values}));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowcast, library) {
  library.def("move_bytes(Tensor(v!) values, Tensor(c!) codes, bool writes_values) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(narrowcast, CPU, library) { library.impl("move_bytes", TORCH_BOX(&move_bytes)); }
STABLE_TORCH_LIBRARY_IMPL(narrowcast, CUDA, library) { library.impl("move_bytes", TORCH_BOX(&move_bytes)); }

}  // namespace narrowcast::python
