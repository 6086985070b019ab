// Compiles one unit of the mma matmuls, for nvcc, a HIP compiler or the simulator.
#include <cstddef>
#include <tuple>

#include "gpu/units.hpp"
#include "matmul/mma/family.hpp"
#include "narrowcast/kernels/matmul/mma/kernel.hpp"
#include "narrowcast/kernels/matmul/mma/reduce.hpp"

namespace narrowcast {
namespace {

namespace mma = kernels::mma;
using matmul::mma::Instance;
using matmul::mma::kInstances;

constexpr auto kind_of(const Instance& entry) { return entry.kind; }
constexpr auto shape_of(const Instance& entry) { return std::tuple(entry.kind.loop, entry.slot); }

struct Compile {
  template <size_t Index>
  static gpu::Kernel kernel() {
    constexpr Instance kEntry = kInstances[Index];
    if constexpr (gpu::is_built(kInstances, Index, kind_of, shape_of)) {
      using V = mma::Variant<kEntry.kind.loop, kEntry.kind.type, kEntry.kind.decoding, kEntry.slot>;
      return {device::kernel_handle<mma::Args, mma::mma_linear<V>>()};
    } else {
      return {};
    }
  }
};

}  // namespace

template <>
gpu::Kernel gpu::kernel_in_unit<Instance, NC_UNIT>(size_t position) {
  return compile_unit<Compile, kInstances.size(), NC_UNIT>(position);
}

#if NC_UNIT == 0
const void* matmul::mma::kernel(size_t instance) { return gpu::kernel_at<Instance>(instance).handle; }

const void* matmul::mma::reduce_kernel() {
  return device::kernel_handle<
      kernels::mma::Args,
      kernels::mma::reduce_splits<kernels::mma::kReduceTokens, kernels::mma::kReduceChannels>>();
}
#endif

}  // namespace narrowcast
