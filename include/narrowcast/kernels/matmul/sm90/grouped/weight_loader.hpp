// The warp that finds a grouped kernel's tiles, and loads their weights.
#pragma once

#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/kernels/matmul/schedule/grouped_walk.hpp"
#include "narrowcast/kernels/matmul/sm90/weight_only_producers.hpp"

namespace narrowcast::kernels::sm90 {

// Calls load(step, stage, its `full` barrier) in one lane, as the stages come free. The whole warp keeps the
// state, so that it can stay in uniform registers: this warp gets few issue slots, and could set the pace.
template <class C, class Load>
NC_DEVICE void for_each_free_stage(typename C::Storage& storage, const BlockShare<C>& work,
                                   PipelineState<C::kStages>& state, Load load) {
  NC_NO_UNROLL
  for (uint32_t step = work.first_step; step < work.end_step; ++step, state.advance()) {
    storage.empty[state.stage].wait(state.parity ^ 1);
    if (hw::elected()) load(step, storage.stages[state.stage], storage.full[state.stage]);
  }
}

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

// Each panel's codes, scales and offsets are contiguous along K.
template <class C>
NC_DEVICE void load_weight_panels(typename C::Storage& storage, const BlockShare<C>& work, const Tile& tile,
                                  uint64_t policy, PipelineState<C::kStages>& state) {
  const Args& args = work.args;
  const problem::Operand& both = args.problem.w[0];  // the two weights differ only in their addresses
  const auto weight_of = [&](int panel) -> auto& { return args.problem.w[2 * panel / C::kPanels]; };
  uint32_t first_groups[C::kPanels];
  const std::byte* codes[C::kPanels];
  NC_UNROLL
  for (int i = 0; i < C::kPanels; ++i) {
    const uint32_t number = panel_number<C>(args.problem, tile, i);
    first_groups[i] = number * both.panels.groups;
    codes[i] = weight_of(i).data.data + uint64_t{number * both.panels.units} * C::kUnitBytes;
  }
  constexpr uint32_t kCodeBytes = C::kStageUnits * C::kUnitBytes;
  const uint32_t groups = formats::larger(C::kDepth >> both.log2_block_columns, 1U);
  const uint32_t bytes =
      C::kPanels * (kCodeBytes + groups * (args.group_scale_bytes + args.group_offset_bytes));
  for_each_free_stage(storage, work, state, [&](uint32_t step, C::Stage& stage, hw::Barrier& full) {
    full.arrive_expecting(bytes);
    NC_UNROLL
    for (int i = 0; i < C::kPanels; ++i)
      hw::load_bytes(stage.panels[i].codes, codes[i] + uint64_t{step} * kCodeBytes, kCodeBytes, full, policy);
    const uint32_t group = step * C::kDepth >> both.log2_block_columns;
    const auto load_groups = [&](problem::Array problem::Operand::* array, uint32_t group_bytes,
                                 uint32_t at) {
      if (group_bytes == 0) return;
      NC_UNROLL
      for (int i = 0; i < C::kPanels; ++i) {
        const std::byte* from = (weight_of(i).*array).data + uint64_t{first_groups[i] + group} * group_bytes;
        hw::load_bytes(stage.panels[i].scales + at, from, groups * group_bytes, full, policy);
      }
    };
    if constexpr (C::kScales > 0) load_groups(&problem::Operand::scale, args.group_scale_bytes, 0);
    if constexpr (C::kFacts.offsets)
      load_groups(&problem::Operand::offset, args.group_offset_bytes, C::kOffsetsAt);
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
      load_weight_panels(storage, work, found.tile, policy, state);
    } else {
      load_weight_boxes(storage, work, found.tile, policy, state);
    }
  }
  storage.found.send(sent, {});
  hw::start_next_kernel();
}

}  // namespace narrowcast::kernels::sm90
