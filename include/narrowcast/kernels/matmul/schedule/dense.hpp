// The tiles of a product whose batches all have the same number of rows.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/kernels/matmul/schedule/band.hpp"
#include "narrowcast/kernels/matmul/tile.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::kernels {

struct DenseSchedule {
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
    const formats::Cell place = place_in_bands(index % (down * across), down, across, band);
    const uint32_t row = place.row * tile_rows;
    return {.weight = batch,
            .channel = place.column * tile_channels,
            .input_matrix = batch,
            .input_row = row,
            .output_row = batch * out_matrix_rows + row,
            .rows = formats::smaller(tile_rows, batch_rows - row)};
  }
};

}  // namespace narrowcast::kernels
