// The tiles of a grouped product, as far as the host can know them. grouped_walk.hpp finds them on the
// device.
#pragma once

#include <bit>
#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::kernels {

// A segment takes as few tiles as can hold it. Its rows are dealt out evenly among them, in granules: the
// fewest rows that save a kernel any time. Both sizes are powers of two.
struct GroupedSchedule {
  uint32_t log2_tile_rows = 0;
  uint32_t log2_granule = 0;
  uint32_t tile_channels = 1;
  formats::IndexDivisor across{};
  uint32_t limit = 0;  // no routing has more tiles, unless its segments overlap

  constexpr GroupedSchedule() = default;
  constexpr GroupedSchedule(const problem::Linear& problem, uint32_t rows, uint32_t channels,
                            uint32_t granule)
      : log2_tile_rows(std::countr_zero(rows)),
        log2_granule(std::countr_zero(granule)),
        tile_channels(channels),
        across(static_cast<uint32_t>(formats::ceil_div(problem.n, channels))) {
    // A segment's first row takes a tile, and each further tile takes a whole tile's rows more.
    const uint32_t segments =
        problem.segments.slots.ids != nullptr ? problem.m : formats::smaller(problem.batches, problem.m);
    limit = (segments + (problem.m - segments) / rows) * across.value();
  }
};

}  // namespace narrowcast::kernels
