// The warps that feed the consumers.
#pragma once

#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/kernels/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

// One thread. While the kernel before this one drains, memory would otherwise be idle.
template <class C>
NC_DEVICE void prefetch(const Schedule<C>& schedule) {
  const Args& args = schedule.args;
  const Tile& tile = schedule.first;
  hw::prefetch_map(&args.a);
  hw::prefetch_map(&args.w[0]);
  if (args.problem.gated) hw::prefetch_map(&args.w[1]);
  if (!C::kNarrow) hw::prefetch_map(&args.out);
  if (C::kScaled && args.scale_box != ScaleBox::none) hw::prefetch_map(&args.a_scales);
  const uint32_t end = formats::smaller(schedule.end_step, schedule.first_step + args.prefetch_steps);
  if (tile.token != 0) return;
  NC_NO_UNROLL
  for (uint32_t step = schedule.first_step; step < end; ++step) {
    hw::prefetch_box(&args.w[0], corner_of(args.problem.w[0], tile.batch, tile.channel, step));
    if (args.problem.gated)
      hw::prefetch_box(&args.w[1], corner_of(args.problem.w[1], tile.batch, tile.channel, step));
  }
}

// The consumers, at the same time. Later these loads would queue behind the weights, for over a microsecond.
template <class C>
NC_DEVICE void prefetch_terms(const Schedule<C>& schedule) {
  const formats::LinearProblem& problem = schedule.args.problem;
  const Tile& tile = schedule.first;
  const uint32_t column = C::kScaled ? schedule.first_step * kStep : 0;
  const auto prefetch = [](const formats::Array& array, uint64_t index) {
    if (array) hw::prefetch_line(array.at(index));
  };
  const uint32_t thread = device::thread_index();
  if (thread < C::kTokens && tile.token + thread < problem.m)
    prefetch(problem.a.scale, problem.a.scale_index(tile.batch, {tile.token + thread, column}));
  const WeightRow place = WeightRow::of<C::kChannels>(problem, tile, thread);
  if (thread >= C::kChannels || place.row >= problem.n) return;
  const formats::Weight& w = problem.w[place.weight];
  prefetch(w.scale, w.scale_index(tile.batch, {place.row, column}));
  prefetch(w.bias, place.row);
  prefetch(w.global_scale, 0);
}

// One thread.
template <class C>
NC_DEVICE void load_operands(typename C::Storage& storage, const Schedule<C>& schedule) {
  const Args& args = schedule.args;
  const formats::LinearProblem& problem = args.problem;
  const uint64_t weight_policy = hw::cache_policy(args.order.down == 1);  // each is read once
  Cursor<C::kStages> cursor;
  schedule.for_each_tile([&](const Tile& tile) {
    NC_NO_UNROLL
    for (uint32_t step = schedule.first_step; step < schedule.end_step; ++step, cursor.advance()) {
      typename C::Stage& stage = storage.stages[cursor.stage];
      hw::Barrier& full = storage.full[cursor.stage];
      storage.empty[cursor.stage].wait(cursor.parity ^ 1);
      full.arrive_expecting(args.stage_bytes);
      hw::load_box(stage.channels, &args.w[0], corner_of(problem.w[0], tile.batch, tile.channel, step), full,
                   weight_policy);
      if (problem.gated) {
        hw::load_box(stage.channels + C::kChannels / 2 * kStep, &args.w[1],
                     corner_of(problem.w[1], tile.batch, tile.channel, step), full, weight_policy);
      }
      schedule.load_token_box(stage.tokens, tile, step, full);
    }
  });
  // No sooner, or its prefetch would compete with these loads, and not fill the gap after them.
  hw::start_next_kernel();
}

// Two warps, which have a whole main loop in which to fetch what its epilogue needs.
template <class C>
NC_DEVICE void load_terms(typename C::Storage& storage, const Schedule<C>& schedule) {
  const uint32_t thread = device::thread_index() % 64;
  uint32_t parity = 1;
  schedule.for_each_tile([&](const Tile& tile) {
    storage.terms_empty.wait(parity);
    parity ^= 1;
    if (thread == 0) storage.tile = tile;
    storage.terms.load(schedule.args.problem, tile, schedule.deferred(), thread, 64);
    storage.terms_full.arrive();
  });
}

}  // namespace narrowcast::kernels::sm90
