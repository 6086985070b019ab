// Compiles one share of the Hopper matmuls, for sm_90a alone.
#include <array>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "cuda/hopper_kernels.hpp"
#include "gpu/shares.hpp"
#include "narrowcast/kernels/sm90/linear.hpp"
#include "narrowcast/plan/linear_instances.hpp"

namespace narrowcast::gpu {
namespace {

namespace sm90 = kernels::sm90;

template <size_t Index>
HopperKernel kernel_of() {
  constexpr sm90::Instance kEntry = plan::kHopperInstances[Index];
  using C =
      std::conditional_t<kEntry.decoding == sm90::Decoding::none,
                         sm90::Config<kEntry.format, kEntry.scaling, kEntry.narrow, kEntry.tokens,
                                      kEntry.channels, kEntry.stages, kEntry.buffers>,
                         sm90::WeightOnlyConfig<kEntry.decoding, kEntry.values, kEntry.narrow, kEntry.tokens,
                                                kEntry.channels, kEntry.stages, kEntry.slices>>;
  return {device::kernel_handle<sm90::Args, sm90::hopper_linear<C>>(), C::kThreads,
          sizeof(typename C::Storage)};
}

template <size_t... Position>
HopperKernel kernel_at(size_t position, std::index_sequence<Position...> /*all*/) {
  static const std::array kernels{kernel_of<Position * kShares + NC_SHARE>()...};
  return kernels[position];
}

}  // namespace

template <>
HopperKernel hopper_kernel_in_share<NC_SHARE>(size_t position) {
  return kernel_at(position, std::make_index_sequence<share_size(plan::kHopperInstances.size(), NC_SHARE)>());
}

#if NC_SHARE == 0
const void* weight_sums_kernel() {
  return device::kernel_handle<sm90::WeightSumArgs, sm90::weight_sums<sm90::kWeightSumThreads>>();
}
#endif

}  // namespace narrowcast::gpu
