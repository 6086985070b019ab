// The order of one matrix's tiles. It walks down a band of rows before it moves across, so that tiles that
// run together share operands in L2.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/scale_grid.hpp"

namespace narrowcast::kernels {

inline constexpr uint32_t kBandRows = 2048;

// All of these count tiles.
NC_INLINE constexpr formats::Cell place_in_bands(uint32_t index, uint32_t down, uint32_t across,
                                                 uint32_t band) {
  const uint32_t top = index / (band * across) * band;
  const uint32_t height = formats::smaller(band, down - top);
  const uint32_t in_band = index - top * across;
  return {top + in_band % height, in_band / height};
}

}  // namespace narrowcast::kernels
