// The warp that loads a grouped kernel's weights.
#pragma once

#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/tiles.hpp"
#include "narrowcast/kernels/matmul/sm90/weight_only_producers.hpp"

namespace narrowcast::kernels::sm90 {

// Each half of the tile's channels is a box. One that lies wholly past the edge is not loaded.
template <class C>
NC_DEVICE void load_weight_boxes(typename C::Storage& storage, const BlockShare<C>& work, const Tile& tile,
                                 uint64_t policy, PipelineState<C::kStages>& state) {
  const Args& args = work.args;
  const WeightRow second = WeightRow::of<C::kChannels>(args.problem.gated, tile, C::kChannels / 2);
  const bool both = second.row < args.problem.n;
  NC_NO_UNROLL
  for (uint32_t step = work.first_step; step < work.end_step; ++step, state.advance()) {
    std::byte* channels = storage.stages[state.stage].channels;
    hw::Barrier& full = storage.full[state.stage];
    storage.empty[state.stage].wait(state.parity ^ 1);
    full.arrive_expecting(both ? 2 * args.stage_bytes : args.stage_bytes);
    hw::load_box(channels, &args.w[0], box_origin(args.problem.w[0], tile.weight, tile.channel, step), full,
                 policy);
    if (both) {
      hw::load_box(channels + C::kChannels / 2 * kStep, &args.w[second.projection],
                   box_origin(args.problem.w[1], tile.weight, second.row, step), full, policy);
    }
  }
}

template <class C>
NC_DEVICE void load_weights(typename C::Storage& storage, const BlockShare<C>& work) {
  PipelineState<C::kStages> state;
  for_each_grouped_tile(work, [&](const GroupedWalk::Found& found) {
    // The same lane is elected each time, and keeps the state.
    if (hw::elected()) {
      if constexpr (C::kWeightOnly) {
        load_panels_of<C>(storage, work, found.tile, hw::cache_policy(found.alone), state);
      } else {
        load_weight_boxes(storage, work, found.tile, hw::cache_policy(found.alone), state);
      }
    }
    hw::sync_warp();
  });
  hw::start_next_kernel();
}

}  // namespace narrowcast::kernels::sm90
