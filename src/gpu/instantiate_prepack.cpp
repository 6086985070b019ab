// Compiles the kernel that prepacks weights, for nvcc, a HIP compiler or the simulator.
#include "gpu/runtime.hpp"
#include "narrowcast/kernels/matmul/weights/prepack.hpp"

namespace narrowcast::gpu {

const void* prepack_kernel() {
  return device::kernel_handle<kernels::PrepackArgs, kernels::prepack_weight<kernels::kPrepackThreads>>();
}

}  // namespace narrowcast::gpu
