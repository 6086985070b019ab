// The threads that feed a weight-only kernel's consumers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/formats/panels.hpp"
#include "narrowcast/kernels/matmul/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

// The number of one of a tile's panels. A panel past the edge repeats the last one.
template <class C>
NC_DEVICE uint32_t panel_number(const problem::Linear& problem, const Tile& tile, uint32_t index) {
  const WeightRow place = WeightRow::of<C::kChannels>(problem.gated, tile, index * formats::kPanelRows);
  return static_cast<uint32_t>(
      problem.w[0].panels.panel_of(tile.weight, formats::smaller(place.row, problem.n - 1)));
}

// Calls use(from, bytes, offset in the stage's panel) for the codes, scales and offsets of some units of a
// tile's panel `index`, which is panel `number` of its weight. Each part is contiguous along K.
template <class C, class Use>
NC_DEVICE void for_each_part(const Args& args, uint32_t index, uint32_t number, uint32_t unit, uint32_t units,
                             Use use) {
  constexpr uint32_t kScalesAt = offsetof(typename C::Panel, scales);
  const problem::Operand& both = args.problem.w[0];  // the two weights differ only in their addresses
  const problem::Operand& w = args.problem.w[2 * index < C::kPanels ? 0 : 1];
  const uint32_t group =
      number * both.panels.groups + (unit * formats::kUnitColumns >> both.log2_block_columns);
  const uint32_t groups = formats::larger(units * formats::kUnitColumns >> both.log2_block_columns, 1U);
  const auto use_groups = [&](const problem::Array& array, uint32_t bytes, uint32_t offset) {
    if (bytes > 0) use(array.data + uint64_t{group} * bytes, groups * bytes, offset);
  };
  use(w.data.data + uint64_t{number * both.panels.units + unit} * C::kUnitBytes, units * C::kUnitBytes, 0);
  use_groups(w.scale, args.group_scale_bytes, kScalesAt);
  if (C::kFacts.offsets && !C::kFp8) use_groups(w.offset, args.group_offset_bytes, kScalesAt + C::kOffsetsAt);
}

// A tile's first stage also brings the exponents of its rows, if its kernel folds MXFP4.
template <class C>
inline constexpr bool kLoadsExponents = C::kFp8 && C::kDecoding == Decoding::e2m1;

template <class C>
NC_DEVICE const std::byte* exponents_of(const Args& args, uint32_t index, uint32_t number) {
  return args.problem.w[2 * index < C::kPanels ? 0 : 1].row_exponents +
         uint64_t{number} * formats::kPanelRows;
}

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
    const uint32_t number = panel_number<C>(args.problem, work.first_tile, i);
    if (kLoadsExponents<C>) hw::prefetch_line(exponents_of<C>(args, i, number));
    for_each_part<C>(
        args, i, number, work.first_step * C::kStageUnits, units,
        [](const std::byte* from, uint32_t bytes, uint32_t /*offset*/) { hw::prefetch_bytes(from, bytes); });
  }
}

// A whole warp runs this. Each panel's codes, scales and offsets are contiguous along K.
template <class C>
NC_DEVICE void load_panels_of(typename C::Storage& storage, const BlockShare<C>& work, const Tile& tile,
                              uint64_t policy, PipelineState<C::kStages>& state) {
  const Args& args = work.args;
  const problem::Operand& both = args.problem.w[0];  // the two weights differ only in their addresses
  const auto weight_of = [&](int panel) -> auto& { return args.problem.w[2 * panel / C::kPanels]; };
  uint32_t first_groups[C::kPanels];
  const std::byte* codes[C::kPanels];
  if constexpr (kLoadsExponents<C>) storage.empty[state.stage].wait(state.parity ^ 1);
  NC_UNROLL
  for (int i = 0; i < C::kPanels; ++i) {
    const uint32_t number = panel_number<C>(args.problem, tile, i);
    first_groups[i] = number * both.panels.groups;
    codes[i] = weight_of(i).data.data + uint64_t{number * both.panels.units} * C::kUnitBytes;
    if (kLoadsExponents<C> && hw::elected()) {
      storage.full[state.stage].expect(formats::kPanelRows);
      hw::load_bytes(storage.stages[state.stage].panels[i].scales + C::kExponentsAt,
                     exponents_of<C>(args, i, number), formats::kPanelRows, storage.full[state.stage],
                     policy);
    }
  }
  for_each_free_stage(storage, work, state, [&](uint32_t step, C::Stage& stage, hw::Barrier& full) {
    const uint32_t units = units_in<C>(args, step, step + 1);
    const uint32_t groups = formats::larger(units * formats::kUnitColumns >> both.log2_block_columns, 1U);
    full.arrive_expecting(
        C::kPanels * (units * C::kUnitBytes + groups * (args.group_scale_bytes + args.group_offset_bytes)));
    NC_UNROLL
    for (int i = 0; i < C::kPanels; ++i)
      hw::load_bytes(stage.panels[i].codes, codes[i] + uint64_t{step} * (C::kStageUnits * C::kUnitBytes),
                     units * C::kUnitBytes, full, policy);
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
    if constexpr (C::kFacts.offsets && !C::kFp8)
      load_groups(&problem::Operand::offset, args.group_offset_bytes, C::kOffsetsAt);
  });
}

// A whole warp runs this.
template <class C>
NC_DEVICE void load_panels(typename C::Storage& storage, const BlockWork<C>& work) {
  const uint64_t policy = hw::cache_policy(work.args.schedule.down == 1);  // then each weight is read once
  PipelineState<C::kStages> state;
  work.for_each_tile([&](Tile tile) {
    tile.weight = hw::uniform(tile.weight);
    tile.channel = hw::uniform(tile.channel);
    load_panels_of<C>(storage, work, tile, policy, state);
  });
  hw::start_next_kernel();
}

// One thread runs this.
template <class C>
NC_DEVICE void load_tokens(typename C::Storage& storage, const BlockWork<C>& work) {
  constexpr uint32_t kBoxes = C::kStageUnits / C::kBoxUnits;
  const Args& args = work.args;
  PipelineState<C::kStages> state;
  work.for_each_tile([&](const Tile& tile) {
    NC_NO_UNROLL
    for (uint32_t step = work.first_step; step < work.end_step; ++step, state.advance()) {
      const uint32_t boxes = units_in<C>(args, step, step + 1) / C::kBoxUnits;
      storage.empty[state.stage].wait(state.parity ^ 1);
      storage.full[state.stage].arrive_expecting(boxes * args.stage_bytes);
      NC_UNROLL
      for (uint32_t i = 0; i < kBoxes; ++i) {
        if (i < boxes)
          load_token_box(work, storage.stages[state.stage].tokens[i], tile, step * kBoxes + i,
                         storage.full[state.stage]);
      }
    }
  });
}

}  // namespace narrowcast::kernels::sm90
