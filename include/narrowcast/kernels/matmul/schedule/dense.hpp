// The tiles of a product whose batches all have the same number of rows.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/kernels/matmul/tile.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::kernels {

// Walks down a band of rows before it moves across, so that tiles that run together share operands in L2.
struct DenseSchedule {
  static constexpr uint32_t kBandRows = 2048;

  uint32_t tile_rows = 1;
  uint32_t tile_channels = 1;
  uint32_t down = 1;  // tiles in a batch, in each direction
  uint32_t across = 1;
  uint32_t band = 1;   // tiles down a band
  uint32_t count = 0;  // of all tiles
  uint32_t batch_rows = 0;
  uint32_t out_matrix_rows = 0;

  constexpr DenseSchedule() = default;
  constexpr DenseSchedule(const problem::Linear& problem, uint32_t rows, uint32_t channels)
      : tile_rows(rows),
        tile_channels(channels),
        down(static_cast<uint32_t>(formats::ceil_div(problem.m, rows))),
        across(static_cast<uint32_t>(formats::ceil_div(problem.n, channels))),
        band(formats::smaller(down, kBandRows / rows)),
        count(problem.batches * down * across),
        batch_rows(problem.m),
        out_matrix_rows(problem.out_matrix_rows) {}

  NC_INLINE constexpr Tile at(uint32_t index) const {
    const uint32_t batch = index / (down * across);
    const uint32_t in_batch = index % (down * across);
    const uint32_t top = in_batch / (band * across) * band;
    const uint32_t height = formats::smaller(band, down - top);
    const uint32_t in_band = in_batch - top * across;
    const uint32_t row = (top + in_band % height) * tile_rows;
    return {.weight = batch,
            .channel = in_band / height * tile_channels,
            .input_matrix = batch,
            .input_row = row,
            .output_row = batch * out_matrix_rows + row,
            .rows = formats::smaller(tile_rows, batch_rows - row)};
  }
};

}  // namespace narrowcast::kernels
