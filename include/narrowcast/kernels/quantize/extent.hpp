// The reduce stage: how far values reach from zero.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/reduce.hpp"
#include "narrowcast/formats/bits.hpp"

namespace narrowcast::kernels {

// Magnitudes as fp32 bits, so that an integer maximum keeps NaN. Only zero points tell the signs apart:
// otherwise `above` covers every value, and `below` stays 0.
struct Extent {
  uint32_t above = 0;
  uint32_t below = 0;

  NC_DEVICE uint32_t amax_bits() const { return formats::larger(above, below); }

  NC_DEVICE void include(Extent other) {
    above = formats::larger(above, other.above);
    below = formats::larger(below, other.below);
  }

  NC_DEVICE Extent across_lanes(uint32_t lanes, bool two_sided) const {
    return {device::lanes_max(above, lanes), two_sided ? device::lanes_max(below, lanes) : 0};
  }

  // At most once in a kernel.
  NC_DEVICE Extent across_block(bool two_sided) const {
    NC_SHARED device::WaveMaxima above_maxima;  // NOLINT(*-static-initializers): shared memory has none
    NC_SHARED device::WaveMaxima below_maxima;  // NOLINT(*-static-initializers): shared memory has none
    return {device::block_max(above, above_maxima), two_sided ? device::block_max(below, below_maxima) : 0};
  }
};

}  // namespace narrowcast::kernels
