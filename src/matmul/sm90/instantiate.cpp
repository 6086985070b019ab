// Compiles one unit of the sm90 matmuls, for sm_90a alone.
#include <cstddef>
#include <tuple>
#include <type_traits>

#include "gpu/units.hpp"
#include "matmul/sm90/instances.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/kernel.hpp"
#include "narrowcast/kernels/matmul/sm90/kernel.hpp"

namespace narrowcast {
namespace {

namespace sm90 = kernels::sm90;
using matmul::sm90::kInstances;

constexpr auto main_loop_of(const sm90::Instance& entry) {
  return std::tuple(entry.weight_only(), entry.promotion, entry.split_k, entry.grouped);
}

constexpr auto types_of(const sm90::Instance& entry) {
  return std::tuple(entry.format, entry.decoding, entry.values);
}

template <class C, void (*Kernel)(sm90::Args)>
gpu::Kernel kernel_of() {
  return {.handle = device::kernel_handle<sm90::Args, Kernel>(),
          .threads = C::kThreads,
          .shared_bytes = sizeof(typename C::Storage)};
}

struct Compile {
  template <size_t Index>
  static gpu::Kernel kernel() {
    constexpr sm90::Instance kEntry = kInstances[Index];
    using Prepacked = sm90::WeightOnlyShape<kEntry.decoding, kEntry.values, kEntry.promotion, kEntry.split_k,
                                            kEntry.tokens, kEntry.channels, kEntry.stages, kEntry.k_slices>;
    if constexpr (!gpu::is_built(kInstances, Index, main_loop_of, types_of)) {
      return {};
    } else if constexpr (kEntry.grouped) {
      using C = sm90::GroupedConfig<
          std::conditional_t<kEntry.weight_only(), Prepacked,
                             sm90::EightBitShape<kEntry.format, kEntry.promotion, kEntry.split_k,
                                                 kEntry.tokens, kEntry.channels, kEntry.stages>>>;
      return kernel_of<C, sm90::sm90_grouped_linear<C>>();
    } else {
      using C =
          std::conditional_t<kEntry.weight_only(), sm90::WeightOnlyConfig<Prepacked>,
                             sm90::Config<kEntry.format, kEntry.promotion, kEntry.split_k, kEntry.tokens,
                                          kEntry.channels, kEntry.stages, kEntry.store_buffers>>;
      return kernel_of<C, sm90::sm90_linear<C>>();
    }
  }
};

}  // namespace

template <>
gpu::Kernel gpu::kernel_in_unit<sm90::Instance, NC_UNIT>(size_t position) {
  return compile_unit<Compile, kInstances.size(), NC_UNIT>(position);
}

#if NC_UNIT == 0
const void* matmul::sm90::weight_sums_kernel() {
  return device::kernel_handle<kernels::sm90::WeightSumArgs,
                               kernels::sm90::weight_sums<kernels::sm90::kWeightSumThreads>>();
}
#endif

}  // namespace narrowcast
