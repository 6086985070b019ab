// Finds a grouped product's tiles from the segments in device memory. A wave does this in its registers, so
// each wave that needs tiles has a walk of its own, and every lane must call.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/reduce.hpp"
#include "narrowcast/kernels/experts/slots.hpp"
#include "narrowcast/kernels/matmul/schedule/band.hpp"
#include "narrowcast/kernels/matmul/schedule/grouped.hpp"
#include "narrowcast/kernels/matmul/tile.hpp"

namespace narrowcast::kernels {

// Tiles are numbered expert by expert. Each lane sums the rows of tiles in a run of experts, so a tile is
// found by one vote among the runs, and one among that run's experts.
class GroupedWalk {
 public:
  NC_DEVICE GroupedWalk(const problem::Linear& problem, const GroupedSchedule& schedule)
      : problem_(problem), schedule_(schedule) {
    if (by_slot()) return;
    uint32_t own = 0;
    constexpr uint32_t kInFlight = 4;
    NC_NO_UNROLL
    for (uint32_t first = 0; first < run(); first += kInFlight) {
      NC_UNROLL
      for (uint32_t i = 0; i < kInFlight; ++i) {
        const uint32_t tiles = tiles_down(segment_of(device::lane_index() * run() + first + i).count);
        own += first + i < run() ? tiles : 0;
      }
    }
    const device::WaveScan scan = device::wave_scan(own);
    before_run_ = scan.before;
    count_ = formats::smaller(count_, scan.total * schedule.across.value());
  }

  NC_DEVICE uint32_t count() const { return count_; }

  struct Found {
    Tile tile;   // it has no rows if its slot is skipped, or if the index is past the count
    bool alone;  // no other tile reads its weights
  };

  NC_DEVICE Found at(uint32_t index) const {
    if (index >= count_) return {};
    const auto [row_of_tiles, column] = schedule_.across.divide(index);
    if (by_slot()) {
      const uint32_t expert = expert_of(problem_.segments.slots, row_of_tiles);
      return {tile_of(expert, column, row_of_tiles, expert < problem_.batches ? 1 : 0), true};
    }
    const uint32_t lanes = device::isa().wave_size;
    const uint32_t lane_of_run = device::wave_count(before_run_ <= row_of_tiles) - 1;
    uint32_t before = device::shuffle(before_run_, lane_of_run);
    NC_NO_UNROLL
    for (uint32_t first = lane_of_run * run(); first < problem_.batches; first += lanes) {
      const Segment own = segment_of(first + device::lane_index());
      const device::WaveScan scan = device::wave_scan(tiles_down(own.count));
      const uint32_t lane = device::wave_count(before + scan.before + tiles_down(own.count) <= row_of_tiles);
      if (lane < lanes) {
        before += device::shuffle(scan.before, lane);
        return in_segment(first + lane, {device::shuffle(own.start, lane), device::shuffle(own.count, lane)},
                          index - before * schedule_.across.value());
      }
      before += scan.total;
    }
    return {};
  }

 private:
  struct Segment {
    uint32_t start;
    uint32_t count;
  };

  NC_DEVICE bool by_slot() const { return problem_.segments.slots.ids != nullptr; }
  NC_DEVICE uint32_t run() const { return (problem_.batches - 1) / device::isa().wave_size + 1; }

  NC_DEVICE uint32_t tiles_down(uint32_t rows) const {
    return (rows + (1 << schedule_.log2_tile_rows) - 1) >> schedule_.log2_tile_rows;
  }

  // Cut to the output's rows. The loads have no branch, so several can be in flight.
  NC_DEVICE Segment segment_of(uint32_t expert) const {
    const uint32_t index = formats::smaller(expert, problem_.batches - 1);
    const uint32_t start =
        formats::smaller(device::load<uint32_t>(problem_.segments.starts + index), problem_.m);
    const auto count =
        static_cast<uint32_t>(formats::larger(device::load<int32_t>(problem_.segments.counts + index), 0));
    return {start, expert == index ? formats::smaller(count, problem_.m - start) : 0};
  }

  NC_DEVICE Found in_segment(uint32_t expert, Segment segment, uint32_t index) const {
    const uint32_t down = tiles_down(segment.count);
    const uint32_t across = schedule_.across.value();
    if (index >= down * across) return {};  // overlapping segments made a sum wrap
    if (down == 1) return {tile_of(expert, index, segment.start, segment.count), true};
    const formats::Cell place = place_in_bands(index, down, across, kBandRows >> schedule_.log2_tile_rows);
    const uint32_t granules = ((segment.count - 1) >> schedule_.log2_granule) + 1;
    const auto first_row = [&](uint32_t tile) {
      return (granules / down * tile + formats::smaller(granules % down, tile)) << schedule_.log2_granule;
    };
    const uint32_t first = first_row(place.row);
    const uint32_t end = formats::smaller(first_row(place.row + 1), segment.count);
    return {tile_of(expert, place.column, segment.start + first, end - first), false};
  }

  NC_DEVICE Tile tile_of(uint32_t expert, uint32_t column, uint32_t row, uint32_t rows) const {
    return {.weight = expert,
            .channel = column * schedule_.tile_channels,
            .input_row = row,
            .output_row = row,
            .rows = rows};
  }

  const problem::Linear& problem_;
  const GroupedSchedule& schedule_;
  uint32_t before_run_ = 0;
  uint32_t count_ = schedule_.limit;
};

// The row of the activations that a tile's token reads. Past the live tokens it repeats the last.
NC_DEVICE uint32_t source_row(const problem::Linear& problem, const Tile& tile, uint32_t token) {
  const problem::Segments& segments = problem.segments;
  const uint32_t row = tile.input_row + formats::smaller(token, tile.rows - 1);
  if (!problem.grouped) return row;
  return formats::smaller(segments.sources == nullptr ? row : device::load<uint32_t>(segments.sources + row),
                          segments.input_rows - 1);
}

}  // namespace narrowcast::kernels
