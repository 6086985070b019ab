// The threads that feed a weight-only kernel's consumers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/formats/panels.hpp"
#include "narrowcast/kernels/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

// Where one of a tile's panels lies. Each of its parts is contiguous along K.
template <class C>
class PanelSource {
 public:
  // A panel past the edge repeats the last one.
  NC_DEVICE PanelSource(const formats::LinearProblem& problem, const Tile& tile, uint32_t index) {
    const WeightRow place = WeightRow::of<C::kChannels>(problem, tile, index * formats::kPanelRows);
    const formats::Operand& w = problem.w[place.weight];
    const uint64_t panel = w.panels.panel_of(tile.batch, formats::smaller(place.row, problem.n - 1));
    codes_ = w.data.data + panel * w.panels.units * C::kUnitBytes;
    scale_bytes_ = w.blockwise() ? formats::kPanelRows * size_of(w.scale.dtype) : 0;
    shift_bytes_ = C::kFacts.shifts && w.shift ? formats::kPanelRows * size_of(w.shift.dtype) : 0;
    scales_ = w.scale.data + panel * w.panels.groups * scale_bytes_;
    shifts_ = w.shift.data + panel * w.panels.groups * shift_bytes_;
  }

  // Calls use(from, bytes, offset in the stage's panel) for each part of some units.
  template <class Use>
  NC_DEVICE void for_each_part(uint32_t unit, uint32_t units, uint32_t column_shift, Use use) const {
    const uint64_t group = unit * formats::kUnitColumns >> column_shift;
    const uint32_t groups = formats::larger(units * formats::kUnitColumns >> column_shift, 1U);
    constexpr uint32_t kTermsAt = offsetof(typename C::Panel, terms);
    use(codes_ + uint64_t{unit} * C::kUnitBytes, units * C::kUnitBytes, 0);
    if (scale_bytes_ > 0) use(scales_ + group * scale_bytes_, groups * scale_bytes_, kTermsAt);
    if (shift_bytes_ > 0) use(shifts_ + group * shift_bytes_, groups * shift_bytes_, kTermsAt + C::kShiftsAt);
  }

 private:
  const std::byte* codes_;
  const std::byte* scales_;
  const std::byte* shifts_;
  uint32_t scale_bytes_;
  uint32_t shift_bytes_;
};

// Of the steps from `first` to `end`.
template <class C>
NC_DEVICE uint32_t units_in(const Args& args, uint32_t first, uint32_t end) {
  if (C::kSlices == 1) return (end - first) * C::kStageUnits;
  return formats::smaller(end * C::kStageUnits, args.problem.w[0].panels.units) - first * C::kStageUnits;
}

// One thread, before the wait for the kernel before.
template <class C>
NC_DEVICE void prefetch_panels(const Schedule<C>& schedule) {
  const Args& args = schedule.args;
  hw::prefetch_map(&args.a);
  if (schedule.first.token != 0 || args.prefetch_steps == 0) return;
  const uint32_t units =
      units_in<C>(args, schedule.first_step,
                  formats::smaller(schedule.end_step, schedule.first_step + args.prefetch_steps));
  NC_NO_UNROLL
  for (uint32_t i = 0; i < C::kPanels; ++i) {
    PanelSource<C>(args.problem, schedule.first, i)
        .for_each_part(schedule.first_step * C::kStageUnits, units, args.problem.w[0].column_shift,
                       [](const std::byte* from, uint32_t bytes, uint32_t /*offset*/) {
                         hw::prefetch_bytes(from, bytes);
                       });
  }
}

// One thread.
template <class C>
NC_DEVICE void load_panels(typename C::Storage& storage, const Schedule<C>& schedule) {
  const Args& args = schedule.args;
  const uint64_t policy = hw::cache_policy(args.order.down == 1);  // each is read once
  Cursor<C::kStages> cursor;
  schedule.for_each_tile([&](const Tile& tile) {
    const PanelSource<C> sources[]{{args.problem, tile, 0}, {args.problem, tile, C::kPanels - 1}};
    NC_NO_UNROLL
    for (uint32_t step = schedule.first_step; step < schedule.end_step; ++step, cursor.advance()) {
      hw::Barrier& full = storage.full[cursor.stage];
      uint32_t total = 0;
      storage.empty[cursor.stage].wait(cursor.parity ^ 1);
      NC_UNROLL
      for (int i = 0; i < C::kPanels; ++i) {
        std::byte* panel = storage.stages[cursor.stage].panels[i].codes;
        sources[i].for_each_part(step * C::kStageUnits, units_in<C>(args, step, step + 1),
                                 args.problem.w[0].column_shift,
                                 [&](const std::byte* from, uint32_t bytes, uint32_t offset) {
                                   hw::load_bytes(panel + offset, from, bytes, full, policy);
                                   total += bytes;
                                 });
      }
      full.arrive_expecting(total);
    }
  });
  hw::start_next_kernel();
}

// One thread.
template <class C>
NC_DEVICE void load_tokens(typename C::Storage& storage, const Schedule<C>& schedule) {
  const Args& args = schedule.args;
  Cursor<C::kStages> cursor;
  schedule.for_each_tile([&](const Tile& tile) {
    NC_NO_UNROLL
    for (uint32_t step = schedule.first_step; step < schedule.end_step; ++step, cursor.advance()) {
      const uint32_t units = units_in<C>(args, step, step + 1);
      storage.empty[cursor.stage].wait(cursor.parity ^ 1);
      storage.full[cursor.stage].arrive_expecting(units * args.stage_bytes);
      NC_UNROLL
      for (uint32_t i = 0; i < C::kStageUnits; ++i) {
        if (i < units)
          schedule.load_token_box(storage.stages[cursor.stage].tokens[i], tile, step * C::kStageUnits + i,
                                  storage.full[cursor.stage]);
      }
    }
  });
}

}  // namespace narrowcast::kernels::sm90
