// The warps that gather a grouped kernel's tokens, with any block scales. TMA cannot gather rows, so they
// copy 16 bytes a thread, and swizzle as TMA would. Dead rows keep whatever they held, which reaches no live
// sum.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/tiles.hpp"
#include "narrowcast/kernels/matmul/sm90/step_scales.hpp"

namespace narrowcast::kernels::sm90 {

// A warp has kRows neighbouring rows. Each of its copies takes four rows, with eight lanes along each.
template <class C>
class TokenLoader {
  static constexpr uint32_t kRows = C::kTokens / C::kGatherWarps;
  static constexpr uint32_t kSlots = scale_slots(C::kStages);

 public:
  NC_DEVICE TokenLoader(C::Storage& storage, const BlockShare<C>& work, uint32_t warp)
      : storage_(storage), work_(work), problem_(work.args.problem), first_row_(warp * kRows) {}

  NC_DEVICE void run() {
    for_each_grouped_tile(work_, [&](const GroupedWalk::Found& found) {
      const Tile& tile = found.tile;
      live_ = static_cast<int>(tile.rows - first_row_);
      NC_UNROLL
      for (uint32_t i = 0; i < kRows / 32; ++i)
        sources_[i] = source_row(problem_, tile, first_row_ + 32 * i + lane_);
      hw::wait_for_previous_kernel();
      NC_NO_UNROLL
      for (uint32_t step = work_.first_step; step < work_.end_step; ++step, state_.advance()) {
        storage_.empty[state_.stage].wait(state_.parity ^ 1);
        if constexpr (C::kScaled) {
          if ((step - work_.first_step) % kScaleSteps == 0) copy_scales(tile, step);
          slot_ = slot_ + 1 == kSlots ? 0 : slot_ + 1;
        }
        auto* boxes = reinterpret_cast<std::byte*>(&storage_.stages[state_.stage].tokens);
        NC_NO_UNROLL
        for (uint32_t i = 0; i < C::kTokenBoxes; ++i)
          copy_box(boxes + i * C::kTokens * kStep, step * C::kTokenBoxes + i);
        storage_.full[state_.stage].arrive_after_copies();
      }
    });
    hw::wait_for_copies();
  }

 private:
  // Calls copy(this lane's row less its first one, that row's source), for at least the live rows.
  template <class Copy>
  NC_DEVICE void for_each_live_row(Copy copy) const {
    constexpr int kAtOnce = C::kSplitK ? 8 : 16;
    NC_UNROLL
    for (int first = 0; first < kRows; first += kAtOnce) {
      if (first >= live_) return;
      NC_UNROLL
      for (int row = first; row < first + kAtOnce; row += 4)
        copy(row, device::shuffle(sources_[row / 32], row % 32 + lane_ / 8));
    }
  }

  // `box` counts kStep bytes along the rows.
  NC_DEVICE void copy_box(std::byte* rows, uint32_t box) const {
    const uint32_t row_bytes = problem_.k * (C::kWeightOnly ? 2 : 1);
    const uint32_t byte = box * kStep + lane_ % 8 * 16;
    const uint32_t bytes = byte < row_bytes ? formats::smaller(row_bytes - byte, 16U) : 0;
    const std::byte* from = problem_.a.data.data + (byte < row_bytes ? byte : 0);
    const auto pitch = static_cast<uint32_t>(problem_.a.data.row_bytes);
    std::byte* to = rows + (first_row_ + lane_ / 8) * kStep;
    const uint32_t swizzled = (lane_ % 8 ^ lane_ / 8) * 16;
    for_each_live_row([&](uint32_t row, uint32_t source) {
      hw::copy_vector(to + row * kStep + (swizzled ^ row % 8 * 16), from + uint64_t{source} * pitch, bytes);
    });
  }

  // For the next kScaleSteps steps, which lie along each row's eight lanes.
  NC_DEVICE void copy_scales(const Tile& tile, uint32_t first_step) const {
    const uint32_t step = first_step + lane_ % kScaleSteps;
    const bool wanted = step < work_.end_step;
    const auto scale_of = [step](const problem::Operand& operand, uint32_t matrix, uint32_t row) {
      const formats::ScaleGrid& grid = operand.scale_grid;
      return reinterpret_cast<const float*>(operand.scale.data) +
             uint64_t{step * kStep >> operand.log2_block_columns} * grid.column_stride +
             uint64_t{operand.scale_row(matrix, row)} * grid.row_stride;
    };
    ScaleSlot<C::kTokens>& slot = storage_.scales[(slot_ + lane_ % kScaleSteps) % kSlots];
    for_each_live_row([&](uint32_t row, uint32_t source) {
      hw::copy_word(slot.tokens + first_row_ + lane_ / 8 + row, scale_of(problem_.a, 0, source), wanted);
    });
    const uint32_t half = lane_ / 8 % 2;
    const WeightRow place = WeightRow::of<C::kChannels>(problem_.gated, tile, half * C::kChannels / 2);
    hw::copy_word(
        slot.halves + half,
        scale_of(problem_.w[place.projection], tile.weight, formats::smaller(place.row, problem_.n - 1)),
        wanted && first_row_ == 0 && lane_ < 16);
  }

  C::Storage& storage_;
  const BlockShare<C>& work_;
  const problem::Linear& problem_;
  uint32_t first_row_;
  uint32_t lane_ = device::lane_index();
  int live_ = 0;                    // of this warp's rows
  uint32_t sources_[kRows / 32]{};  // of the rows that this lane's number counts
  uint32_t slot_ = 0;
  PipelineState<C::kStages> state_;
};

}  // namespace narrowcast::kernels::sm90
