// Compiles the portable matmul kernels, for nvcc, a HIP compiler or the simulator.
#include <array>
#include <cstddef>
#include <utility>

#include "gpu/runtime.hpp"
#include "narrowcast/kernels/linear/portable.hpp"
#include "narrowcast/kernels/linear/prepack.hpp"
#include "narrowcast/plan/linear_instances.hpp"

namespace narrowcast::gpu {
namespace {

template <size_t Index>
const void* handle_of() {
  constexpr kernels::PortableInstance kEntry = plan::kPortableInstances[Index];
  return device::kernel_handle<kernels::PortableArgs,
                               kernels::portable_linear<kEntry.staged, kEntry.tokens, kEntry.channels>>();
}

template <size_t... Index>
const void* handle_at(size_t instance, std::index_sequence<Index...> /*all*/) {
  static const std::array handles{handle_of<Index>()...};
  return handles[instance];
}

}  // namespace

const void* portable_kernel(size_t instance) {
  return handle_at(instance, std::make_index_sequence<plan::kPortableInstances.size()>());
}

const void* prepack_kernel() {
  return device::kernel_handle<kernels::PrepackArgs, kernels::prepack_weight<kernels::kPortableThreads>>();
}

}  // namespace narrowcast::gpu
