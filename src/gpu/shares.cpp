#include "gpu/shares.hpp"

#include <array>
#include <utility>

#include "gpu/runtime.hpp"

namespace narrowcast::gpu {

const void* kernel(size_t instance) {
  constexpr auto kLookups = []<size_t... Share>(std::index_sequence<Share...>) {
    return std::array{&kernel_in_share<Share>...};
  }(std::make_index_sequence<kShares>());
  return kLookups[instance % kShares](instance / kShares);
}

}  // namespace narrowcast::gpu
