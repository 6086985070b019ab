// Compiles the general matmuls, for nvcc, a HIP compiler or the simulator.
#include <cstddef>

#include "gpu/units.hpp"
#include "matmul/general/family.hpp"
#include "narrowcast/kernels/matmul/general/kernel.hpp"

namespace narrowcast::matmul::general {
namespace {

struct Compile {
  template <size_t Index>
  static gpu::Kernel kernel() {
    constexpr Instance kEntry = kInstances[Index];
    return {device::kernel_handle<
        kernels::general::Args,
        kernels::general::general_linear<kEntry.type, kEntry.tokens, kEntry.channels>>()};
  }
};

}  // namespace

const void* kernel(size_t instance) {
  return gpu::compile_unit<Compile, kInstances.size(), 0, 1>(instance).handle;
}

}  // namespace narrowcast::matmul::general
