// Compiles one unit of the quantizers' table, for nvcc, a HIP compiler or the simulator.
#include <cstddef>
#include <tuple>

#include "gpu/units.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/kernels/quantize/dequantize.hpp"
#include "narrowcast/kernels/quantize/given.hpp"
#include "narrowcast/kernels/quantize/groups.hpp"
#include "narrowcast/kernels/quantize/normalized.hpp"
#include "narrowcast/kernels/quantize/partial_maxima.hpp"
#include "narrowcast/kernels/quantize/recipe.hpp"
#include "narrowcast/kernels/quantize/regions.hpp"
#include "narrowcast/kernels/quantize/rewrite.hpp"
#include "narrowcast/kernels/quantize/searched.hpp"
#include "narrowcast/kernels/quantize/transposed.hpp"
#include "narrowcast/plan/instances.hpp"

namespace narrowcast::gpu {
namespace {

using device::kernel_handle;
using kernels::Family;
using kernels::QuantizeArgs;

template <size_t Index>
const void* handle_of() {
  constexpr kernels::Instance kEntry = plan::kInstances[Index];
  using R = kernels::Recipe<kEntry.width, kEntry.packs, kEntry.dtype, kEntry.format, kEntry.scale_format,
                            kEntry.group, kEntry.flat, kEntry.input, kEntry.output>;
  if constexpr (kEntry.family == Family::groups) {
    return kernel_handle<QuantizeArgs, kernels::quantize_groups<R>>();
  } else if constexpr (kEntry.family == Family::rows) {
    return kernel_handle<QuantizeArgs, kernels::quantize_rows<R>>();
  } else if constexpr (kEntry.family == Family::row_slices) {
    return kernel_handle<QuantizeArgs, kernels::quantize_row_slices<R>>();
  } else if constexpr (kEntry.family == Family::tiles) {
    return kernel_handle<QuantizeArgs, kernels::quantize_tiles<R>>();
  } else if constexpr (kEntry.family == Family::normalized) {
    return kernel_handle<QuantizeArgs, kernels::quantize_normalized<R>>();
  } else if constexpr (kEntry.family == Family::short_normalized) {
    return kernel_handle<QuantizeArgs, kernels::quantize_short_normalized<R>>();
  } else if constexpr (kEntry.family == Family::transposed) {
    return kernel_handle<QuantizeArgs, kernels::quantize_transposed<R>>();
  } else if constexpr (kEntry.family == Family::searched) {
    return kernel_handle<QuantizeArgs, kernels::quantize_searched<R>>();
  } else if constexpr (kEntry.family == Family::given_scale) {
    return kernel_handle<QuantizeArgs, kernels::quantize_given_scale<R>>();
  } else if constexpr (kEntry.family == Family::given_amax) {
    return kernel_handle<QuantizeArgs, kernels::quantize_given_amax<R>>();
  } else if constexpr (kEntry.family == Family::partials) {
    return kernel_handle<QuantizeArgs, kernels::partial_maxima<R>>();
  } else if constexpr (kEntry.family == Family::dequantize) {
    return kernel_handle<kernels::DequantizeArgs, kernels::dequantize<R>>();
  } else if constexpr (kEntry.family == Family::copy_scales) {
    return kernel_handle<kernels::CopyScalesArgs, kernels::copy_scales<R>>();
  } else {
    return kernel_handle<kernels::FnuzCodesArgs, kernels::fnuz_codes<R>>();
  }
}

constexpr auto loads_of(const kernels::Instance& entry) {
  return std::tuple(entry.family, entry.width, entry.packs, entry.flat, entry.input, entry.output,
                    entry.general());
}

constexpr auto codes_of(const kernels::Instance& entry) {
  return std::tuple(entry.family, entry.format, entry.scale_format);
}

constexpr auto values_of(const kernels::Instance& entry) { return std::tuple(entry.family, entry.dtype); }

struct Compile {
  template <size_t Index>
  static Kernel kernel() {
    constexpr bool kWanted = NC_FNUZ || !plan::kInstances[Index].needs_fnuz();
    if constexpr (kWanted && is_built(plan::kInstances, Index, loads_of, codes_of, values_of)) {
      return {handle_of<Index>()};
    } else {
      return {};
    }
  }
};

}  // namespace

template <>
Kernel kernel_in_unit<kernels::Instance, NC_UNIT>(size_t position) {
  return compile_unit<Compile, plan::kInstances.size(), NC_UNIT>(position);
}

}  // namespace narrowcast::gpu
