// The warp that finds a grouped kernel's tiles, and loads their weights.
#pragma once

#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/kernels/matmul/schedule/grouped_walk.hpp"
#include "narrowcast/kernels/matmul/sm90/weight_only_producers.hpp"

namespace narrowcast::kernels::sm90 {

// Each half of the tile's channels is a box. One that lies wholly past the edge is not loaded.
template <class C>
NC_DEVICE void load_weight_boxes(typename C::Storage& storage, const BlockShare<C>& work, const Tile& tile,
                                 uint64_t policy, PipelineState<C::kStages>& state) {
  const Args& args = work.args;
  const WeightRow second = WeightRow::of<C::kChannels>(args.problem.gated, tile, C::kChannels / 2);
  const bool both = second.row < args.problem.n;
  for_each_free_stage(storage, work, state, [&](uint32_t step, C::Stage& stage, hw::Barrier& full) {
    full.arrive_expecting(both ? 2 * args.stage_bytes : args.stage_bytes);
    hw::load_box(stage.channels, &args.w[0], box_origin(args.problem.w[0], tile.weight, tile.channel, step),
                 full, policy);
    if (both) {
      hw::load_box(stage.channels + C::kChannels / 2 * kStep, &args.w[second.projection],
                   box_origin(args.problem.w[1], tile.weight, second.row, step), full, policy);
    }
  });
}

template <class C>
NC_DEVICE void load_weights(typename C::Storage& storage, const BlockShare<C>& work) {
  const Args& args = work.args;
  if (!args.problem.segments.settled) {
    hw::wait_for_previous_kernel();
  } else {
    hw::acquire_earlier_writes();
  }
  const GroupedWalk walk(args.problem, args.grouped);
  const uint32_t count = hw::uniform(walk.count());
  PipelineState<C::kStages> state;
  uint32_t sent = 0;
  NC_NO_UNROLL
  for (uint32_t index = work.first_index; index < count; index += args.clusters) {
    GroupedWalk::Found found = walk.at(index);
    if (hw::uniform(found.tile.rows) == 0) continue;
    storage.found.send(sent, found.tile);
    found.tile.weight = hw::uniform(found.tile.weight);
    found.tile.channel = hw::uniform(found.tile.channel);
    const uint64_t policy = hw::cache_policy(hw::uniform(found.alone) != 0);
    if constexpr (C::kWeightOnly) {
      load_panels_of(storage, work, found.tile, policy, state);
    } else {
      load_weight_boxes(storage, work, found.tile, policy, state);
    }
  }
  storage.found.send(sent, {});
  hw::start_next_kernel();
}

}  // namespace narrowcast::kernels::sm90
