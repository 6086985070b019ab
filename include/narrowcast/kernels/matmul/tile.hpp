// A block's part of a product. A schedule yields tiles, and is all that knows how the product is divided:
// main loops and epilogues take every row and every matrix from the tile.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"

namespace narrowcast::kernels {

struct Tile {
  uint32_t weight = 0;        // which of the weight's matrices
  uint32_t channel = 0;       // the first row of that matrix, and the first column of the output
  uint32_t input_matrix = 0;  // which of the activations' matrices
  uint32_t input_row = 0;     // the first row of that matrix
  uint32_t output_row = 0;    // the first row of the output, whose rows are numbered through all batches
  uint32_t rows = 0;          // that are live, at least one. Those after them belong to other tiles
};

// The row of a weight that one of a tile's channels stands for. A gated tile is the gate's rows, and then the
// same rows of the up projection.
struct WeightRow {
  uint32_t projection;  // 1 for the up projection
  uint32_t row;

  template <int Channels>
  static NC_INLINE constexpr WeightRow of(bool gated, const Tile& tile, uint32_t channel) {
    const bool up = gated && channel >= Channels / 2;
    return {up ? 1U : 0U, tile.channel + channel - (up ? Channels / 2 : 0)};
  }
};

}  // namespace narrowcast::kernels
