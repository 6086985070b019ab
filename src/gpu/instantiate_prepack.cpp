// Compiles the kernels that prepack and expand weights, for nvcc, a HIP compiler or the simulator.
#include "gpu/runtime.hpp"
#include "gpu/units.hpp"
#include "narrowcast/kernels/matmul/weights/expand.hpp"
#include "narrowcast/kernels/matmul/weights/prepack.hpp"

namespace narrowcast::gpu {
namespace {

struct Compile {
  template <size_t Index>
  static Kernel kernel() {
    return {
        device::kernel_handle<kernels::ExpandArgs, kernels::expand_weight<kernels::kUnitOrders[Index]>>()};
  }
};

}  // namespace

const void* expand_kernel(size_t instance) {
  return compile_unit<Compile, std::size(kernels::kUnitOrders), 0, 1>(instance).handle;
}

const void* prepack_kernel() {
  return device::kernel_handle<kernels::PrepackArgs, kernels::prepack_weight<kernels::kPrepackThreads>>();
}

}  // namespace narrowcast::gpu
