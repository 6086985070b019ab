// The kernel table is dealt out in turn to kShares compilations of instantiate.cpp.
#pragma once

#include <cstddef>

namespace narrowcast::gpu {

inline constexpr size_t kShares = NC_SHARES;

constexpr size_t share_size(size_t table_size, size_t share) {
  return (table_size - share + kShares - 1) / kShares;
}

template <size_t Share>
const void* kernel_in_share(size_t position);

}  // namespace narrowcast::gpu
