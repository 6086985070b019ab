// Passes tiles from one warp to others, through a ring in shared memory. A tile with no rows ends the work.
#pragma once

#include <cstdint>

#include "narrowcast/device/reduce.hpp"
#include "narrowcast/kernels/matmul/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

// `Extra` is what comes with each tile. All the functions but `init` are for whole warps.
template <class Extra, int Stages>
struct TileQueue {
  Extra extras[Stages];
  Tile tiles[Stages];
  hw::Barrier full[Stages];
  hw::Barrier empty[Stages];

  // One thread runs this.
  NC_DEVICE void init(uint32_t reading_warps) {
    NC_UNROLL
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init_for_warps(1);
      empty[stage].init_for_warps(reading_warps);
    }
  }

  // `sent` counts the tiles, from zero. fill(extra) writes what comes with the tile.
  template <class Fill>
  NC_DEVICE void send(uint32_t& sent, const Tile& tile, Fill fill) {
    const PipelineState<Stages> state{sent % Stages, sent / Stages % 2};
    empty[state.stage].wait(state.parity ^ 1);
    if (device::lane_index() == 0) tiles[state.stage] = tile;
    fill(extras[state.stage]);
    full[state.stage].arrive_for_warp(device::lane_index());
    ++sent;
  }

  NC_DEVICE void send(uint32_t& sent, const Tile& tile) {
    send(sent, tile, [](Extra& /*extra*/) {});
  }

  // Calls body(tile, its rows, extra) for each tile. The compiler knows that all lanes have the same rows.
  template <class Body>
  NC_DEVICE void receive(Body body) {
    NC_NO_UNROLL
    for (uint32_t received = 0;; ++received) {
      const PipelineState<Stages> state{received % Stages, received / Stages % 2};
      full[state.stage].wait(state.parity);
      const uint32_t rows = hw::uniform(tiles[state.stage].rows);
      if (rows == 0) return;
      body(tiles[state.stage], rows, extras[state.stage]);
      empty[state.stage].arrive_for_warp(device::lane_index());
    }
  }
};

}  // namespace narrowcast::kernels::sm90
