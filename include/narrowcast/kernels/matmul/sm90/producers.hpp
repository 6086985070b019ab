// The warps that feed the consumers of a kernel with 8-bit operands, and those that feed any epilogue.
#pragma once

#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/kernels/matmul/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

// A gated tile's weights are two boxes. So are those of a pair that shares them, and each block loads one.
// Calls use(the box's number, its map, its origin).
template <class C, class Use>
NC_DEVICE void for_each_weight_box(const BlockWork<C>& work, const Tile& tile, uint32_t step, Use use) {
  const problem::Linear& problem = work.args.problem;
  const bool shared = C::kSharesWeights && work.paired();
  const auto use_box = [&](uint32_t box) {
    const WeightRow first = WeightRow::of<C::kChannels>(problem.gated, tile, box * (C::kChannels / 2));
    use(box, &work.args.w[first.projection],
        box_origin(problem.w[first.projection], tile.weight, first.row, step));
  };
  use_box(shared ? work.rank : 0);
  if (problem.gated && !shared) use_box(1);
}

// One thread brings the first weights into L2. While the kernel before this one drains, memory would
// otherwise be idle.
template <class C>
NC_DEVICE void prefetch(const BlockWork<C>& work) {
  const Args& args = work.args;
  const Tile& tile = work.first_tile;
  hw::prefetch_map(&args.a);
  hw::prefetch_map(&args.w[0]);
  if (args.problem.gated) hw::prefetch_map(&args.w[1]);
  if (!C::kSplitK) hw::prefetch_map(&args.out);
  if (C::kScaled && args.scale_box != ScaleBox::none) hw::prefetch_map(&args.a_scales);
  const uint32_t end = formats::smaller(work.end_step, work.first_step + args.prefetch_steps);
  if (tile.input_row >= (C::kSharesWeights ? args.schedule.tile_rows : 1)) return;
  NC_NO_UNROLL
  for (uint32_t step = work.first_step; step < end; ++step) {
    for_each_weight_box(work, tile, step, [](uint32_t /*box*/, const void* map, hw::BoxOrigin at) {
      hw::prefetch_box(map, at);
    });
  }
}

// The consumers do the same for the scales and biases. Later, these loads would queue behind the weights for
// over a microsecond.
template <class C>
NC_DEVICE void prefetch_scales(const BlockWork<C>& work) {
  const problem::Linear& problem = work.args.problem;
  const Tile& tile = work.first_tile;
  const uint32_t column = C::kScaled ? work.first_step * kStep : 0;
  const auto prefetch = [](const problem::Array& array, uint64_t index) {
    if (array) hw::prefetch_line(array.at(index));
  };
  const uint32_t thread = device::thread_index();
  if (thread < tile.rows)
    prefetch(problem.a.scale, problem.a.scale_index(tile.input_matrix, {tile.input_row + thread, column}));
  const WeightRow place = WeightRow::of<C::kChannels>(problem.gated, tile, thread);
  if (thread >= C::kChannels || place.row >= problem.n) return;
  const problem::Weight& w = problem.w[place.projection];
  prefetch(w.scale, w.scale_index(tile.weight, {place.row, column}));
  prefetch(w.bias, place.row);
  prefetch(w.global_scale, 0);
}

// One thread runs this.
template <class C>
NC_DEVICE void load_operands(typename C::Storage& storage, const BlockWork<C>& work) {
  const Args& args = work.args;
  const uint64_t weight_policy = hw::cache_policy(args.schedule.down == 1);  // then each weight is read once
  PipelineState<C::kStages> state;
  work.for_each_tile([&](const Tile& tile) {
    NC_NO_UNROLL
    for (uint32_t step = work.first_step; step < work.end_step; ++step, state.advance()) {
      typename C::Stage& stage = storage.stages[state.stage];
      hw::Barrier& full = storage.full[state.stage];
      storage.empty[state.stage].wait(state.parity ^ 1);
      full.arrive_expecting(args.stage_bytes);
      for_each_weight_box(work, tile, step, [&](uint32_t box, const void* map, hw::BoxOrigin at) {
        std::byte* to = stage.channels + box * (C::kChannels / 2 * kStep);
        if (C::kSharesWeights && work.paired())
          return hw::load_box_for_pair(to, map, at, full, weight_policy);
        hw::load_box(to, map, at, full, weight_policy);
      });
      load_token_box(work, stage.tokens, tile, step, full);
    }
  });
  // If it started sooner, its prefetch would compete with these loads, and not fill the gap after them.
  hw::start_next_kernel();
}

// Two warps run this. They have a whole main loop in which to fetch what its epilogue needs.
template <class C>
NC_DEVICE void load_epilogue_scales(typename C::Storage& storage, const BlockWork<C>& work) {
  const uint32_t thread = device::thread_index() % 64;
  uint32_t parity = 1;
  work.for_each_tile([&](const Tile& tile) {
    storage.epilogue_empty.wait(parity);
    parity ^= 1;
    if (thread == 0) storage.tile = tile;
    storage.epilogue.load(work.args.problem, tile, C::left_to_epilogue(work.args), thread, 64);
    storage.epilogue_full.arrive();
  });
}

}  // namespace narrowcast::kernels::sm90
