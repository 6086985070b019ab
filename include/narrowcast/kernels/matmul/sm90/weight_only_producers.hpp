// The threads that feed a weight-only kernel's consumers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/formats/panels.hpp"
#include "narrowcast/kernels/matmul/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

// Where one of a tile's panels lies. Each of its parts is contiguous along K.
template <class C>
class PanelSource {
 public:
  // A panel past the edge repeats the last one.
  NC_DEVICE PanelSource(const problem::Linear& problem, const Tile& tile, uint32_t index) {
    const WeightRow place = WeightRow::of<C::kChannels>(problem.gated, tile, index * formats::kPanelRows);
    const problem::Operand& w = problem.w[place.projection];
    const uint64_t panel = w.panels.panel_of(tile.weight, formats::smaller(place.row, problem.n - 1));
    codes_ = w.data.data + panel * w.panels.units * C::kUnitBytes;
    scale_bytes_ = w.blockwise() ? formats::kPanelRows * size_of(w.scale.dtype) : 0;
    offset_bytes_ = C::kFacts.offsets && w.offset ? formats::kPanelRows * size_of(w.offset.dtype) : 0;
    scales_ = w.scale.data + panel * w.panels.groups * scale_bytes_;
    offsets_ = w.offset.data + panel * w.panels.groups * offset_bytes_;
  }

  // Calls use(from, bytes, offset in the stage's panel) for each part of some units.
  template <class Use>
  NC_DEVICE void for_each_part(uint32_t unit, uint32_t units, uint32_t log2_block_columns, Use use) const {
    const uint64_t group = unit * formats::kUnitColumns >> log2_block_columns;
    const uint32_t groups = formats::larger(units * formats::kUnitColumns >> log2_block_columns, 1U);
    constexpr uint32_t kScalesAt = offsetof(typename C::Panel, scales);
    use(codes_ + uint64_t{unit} * C::kUnitBytes, units * C::kUnitBytes, 0);
    if (scale_bytes_ > 0) use(scales_ + group * scale_bytes_, groups * scale_bytes_, kScalesAt);
    if (offset_bytes_ > 0)
      use(offsets_ + group * offset_bytes_, groups * offset_bytes_, kScalesAt + C::kOffsetsAt);
  }

 private:
  const std::byte* codes_;
  const std::byte* scales_;
  const std::byte* offsets_;
  uint32_t scale_bytes_;
  uint32_t offset_bytes_;
};

// The units in the steps from `first` to `end`. A weight may end inside its last step.
template <class C>
NC_DEVICE uint32_t units_in(const Args& args, uint32_t first, uint32_t end) {
  if (C::kSlices == 1) return (end - first) * C::kStageUnits;
  return formats::smaller(end * C::kStageUnits, args.problem.w[0].panels.units) - first * C::kStageUnits;
}

// One thread brings the first weights into L2, while the kernel before this one drains.
template <class C>
NC_DEVICE void prefetch_panels(const BlockWork<C>& work) {
  const Args& args = work.args;
  hw::prefetch_map(&args.a);
  if (work.first_tile.input_row != 0 || args.prefetch_steps == 0) return;
  const uint32_t units = units_in<C>(args, work.first_step,
                                     formats::smaller(work.end_step, work.first_step + args.prefetch_steps));
  NC_NO_UNROLL
  for (uint32_t i = 0; i < C::kPanels; ++i) {
    PanelSource<C>(args.problem, work.first_tile, i)
        .for_each_part(work.first_step * C::kStageUnits, units, args.problem.w[0].log2_block_columns,
                       [](const std::byte* from, uint32_t bytes, uint32_t /*offset*/) {
                         hw::prefetch_bytes(from, bytes);
                       });
  }
}

// One thread runs this.
template <class C>
NC_DEVICE void load_panels(typename C::Storage& storage, const BlockWork<C>& work) {
  const Args& args = work.args;
  const uint64_t policy = hw::cache_policy(args.schedule.down == 1);  // then each weight is read once
  PipelineState<C::kStages> state;
  work.for_each_tile([&](const Tile& tile) {
    const PanelSource<C> sources[]{{args.problem, tile, 0}, {args.problem, tile, C::kPanels - 1}};
    NC_NO_UNROLL
    for (uint32_t step = work.first_step; step < work.end_step; ++step, state.advance()) {
      hw::Barrier& full = storage.full[state.stage];
      uint32_t total = 0;
      storage.empty[state.stage].wait(state.parity ^ 1);
      NC_UNROLL
      for (int i = 0; i < C::kPanels; ++i) {
        std::byte* panel = storage.stages[state.stage].panels[i].codes;
        sources[i].for_each_part(step * C::kStageUnits, units_in<C>(args, step, step + 1),
                                 args.problem.w[0].log2_block_columns,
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

// One thread runs this.
template <class C>
NC_DEVICE void load_tokens(typename C::Storage& storage, const BlockWork<C>& work) {
  const Args& args = work.args;
  PipelineState<C::kStages> state;
  work.for_each_tile([&](const Tile& tile) {
    NC_NO_UNROLL
    for (uint32_t step = work.first_step; step < work.end_step; ++step, state.advance()) {
      const uint32_t units = units_in<C>(args, step, step + 1);
      storage.empty[state.stage].wait(state.parity ^ 1);
      storage.full[state.stage].arrive_expecting(units * args.stage_bytes);
      NC_UNROLL
      for (uint32_t i = 0; i < C::kStageUnits; ++i) {
        if (i < units)
          load_token_box(work, storage.stages[state.stage].tokens[i], tile, step * C::kStageUnits + i,
                         storage.full[state.stage]);
      }
    }
  });
}

}  // namespace narrowcast::kernels::sm90
