// Compiles one share of the kernel table. The build passes this file to nvcc, a HIP compiler or the
// simulator once for each NC_SHARE below NC_SHARES, so that the shares compile side by side.
#include <array>
#include <cstddef>
#include <utility>

#include "gpu/shares.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/kernels/dequantize.hpp"
#include "narrowcast/kernels/partial_maxima.hpp"
#include "narrowcast/kernels/quantize_given.hpp"
#include "narrowcast/kernels/quantize_groups.hpp"
#include "narrowcast/kernels/quantize_normalized.hpp"
#include "narrowcast/kernels/quantize_regions.hpp"
#include "narrowcast/kernels/recipe.hpp"
#include "narrowcast/kernels/rewrite.hpp"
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
                            kEntry.group, kEntry.flat, kEntry.input>;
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

template <size_t... Position>
const void* handle_at(size_t position, std::index_sequence<Position...> /*all*/) {
  static const std::array handles{handle_of<Position * kShares + NC_SHARE>()...};
  return handles[position];
}

}  // namespace

template <>
const void* kernel_in_share<NC_SHARE>(size_t position) {
  return handle_at(position, std::make_index_sequence<share_size(plan::kInstances.size(), NC_SHARE)>());
}

}  // namespace narrowcast::gpu
