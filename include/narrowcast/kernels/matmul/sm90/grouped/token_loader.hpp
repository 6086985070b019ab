// The warps that load a grouped kernel's tokens, with any block scales. TMA cannot gather rows, so where
// there are sources they copy 16 bytes a thread, and swizzle as TMA would. Dead rows may hold anything, which
// reaches no live sum.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/device/sm90/wgmma.hpp"
#include "narrowcast/kernels/matmul/schedule/grouped_walk.hpp"
#include "narrowcast/kernels/matmul/sm90/step_scales.hpp"

namespace narrowcast::kernels::sm90 {

// The warps take turns at runs of kTokenRun rows, so that they share a tile that is partly dead. Each copy
// takes four rows, with eight lanes along each.
template <class C>
class TokenLoader {
  static constexpr uint32_t kRuns = C::kTokens / kTokenRun / C::kGatherWarps;  // of each warp
  static constexpr uint32_t kRunStride = kTokenRun * C::kGatherWarps;
  static constexpr uint32_t kSlots = scale_slots(C::kStages);

 public:
  NC_DEVICE TokenLoader(C::Storage& storage, const BlockShare<C>& work, uint32_t warp)
      : storage_(storage), work_(work), problem_(work.args.problem), first_row_(warp * kTokenRun) {}

  NC_DEVICE void run() {
    storage_.found.receive([&](const Tile& tile, uint32_t rows, auto& /*nothing*/) {
      live_ = static_cast<int>(rows - first_row_);
      find_sources(tile);
      // Gathering takes more of shared memory's time from the MMAs. Tiles that have no sources for want of a
      // sort have one row.
      if (problem_.segments.sources == nullptr && rows > kTokenRun / 2) {
        const uint32_t row = hw::uniform(tile.input_row) + first_row_;
        for_each_box(tile, [&](std::byte* to, uint32_t box) { load_box(to, {box * kStep, row, 0}); });
      } else {
        for_each_box(tile, [&](std::byte* to, uint32_t box) { gather_box(to, box); });
      }
    });
    hw::wait_for_copies();
  }

 private:
  // Calls fill(a stage's box, its number along the rows) as the stages come free.
  template <class Fill>
  NC_DEVICE void for_each_box(const Tile& tile, Fill fill) {
    NC_NO_UNROLL
    for (uint32_t step = work_.first_step; step < work_.end_step; ++step, state_.advance()) {
      storage_.empty[state_.stage].wait(state_.parity ^ 1);
      if constexpr (C::kScaled) {
        if ((step - work_.first_step) % kScaleSteps == 0) copy_scales(tile, step);
        slot_ = slot_ + 1 == kSlots ? 0 : slot_ + 1;
      }
      auto* boxes = reinterpret_cast<std::byte*>(&storage_.stages[state_.stage].tokens);
      NC_UNROLL
      for (uint32_t i = 0; i < C::kTokenBoxes; ++i)
        fill(boxes + i * C::kTokens * kStep, step * C::kTokenBoxes + i);
      storage_.full[state_.stage].arrive_after_copies();
    }
  }

  NC_DEVICE void load_box(std::byte* rows, hw::BoxOrigin at) {
    hw::Barrier& full = storage_.full[state_.stage];
    if (!hw::elected()) return;
    NC_UNROLL
    for (int row = 0; row < kRuns * kRunStride; row += kRunStride) {
      if (row >= live_) return;
      full.expect(formats::smaller(kTokenRun, problem_.segments.input_rows) * kStep);
      hw::load_box(rows + (first_row_ + row) * kStep, &work_.args.a, {at.byte, at.row + row, 0}, full,
                   hw::cache_policy(false));
    }
  }

  // A lane's rows are 4 apart. Their sources lie together in shared memory, since there are no registers for
  // them.
  NC_DEVICE uint32_t* sources_of(uint32_t row) const {
    return storage_.sources + first_row_ + row / 16 * 16 + row % 4 * 4 + row / 4 % 4;
  }

  NC_DEVICE void find_sources(const Tile& tile) {
    hw::sync_warp();
    NC_UNROLL
    for (uint32_t row = 0; row < kRuns * kRunStride; row += kRunStride)
      sources_of(lane_)[row] = source_row(problem_, tile, first_row_ + row + lane_);
    hw::sync_warp();
  }

  // Calls copy(this lane's row less its first one, that row's address), for at least the live rows.
  template <class Address, class Copy>
  NC_DEVICE void for_each_live_row(Address address, Copy copy) const {
    constexpr int kBatches = kRuns * kTokenRun / 16;
    const auto first_of = [](int batch) -> int { return batch / 2 * kRunStride + batch % 2 * 16; };
    const auto* fours = reinterpret_cast<const device::Words<4>*>(sources_of(lane_ / 8));
    device::Words<4> sources = fours[0];
    NC_UNROLL
    for (int batch = 0; batch < kBatches; ++batch) {
      const int first = first_of(batch);
      if (first >= live_) return;
      const std::byte* from[4];
      NC_UNROLL
      for (int i = 0; i < 4; ++i) from[i] = address(sources.word[i]);
      sources = fours[first_of((batch + 1) % kBatches) / 4];
      NC_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (!C::kSplitK || first + i / 2 * 8 < live_) copy(first + 4 * i, from[i]);
      }
    }
  }

  NC_DEVICE void gather_box(std::byte* rows, uint32_t box) {
    const uint32_t row_bytes = problem_.k * (C::kScalesTokens ? 1 : 2);
    const uint32_t byte = box * kStep + lane_ % 8 * 16;
    const std::byte* from = problem_.a.data.data + (byte < row_bytes ? byte : 0);
    // Unless it is pinned, the product below has 64 bits a side.
    auto pitch = static_cast<uint32_t>(problem_.a.data.row_bytes);
    hw::pin(pitch);
    // For this lane's even and odd rows. Unless they are pinned, each row's place gets a register.
    uint32_t places[2];
    places[0] = (first_row_ + lane_ / 8) * kStep + (lane_ % 8 ^ lane_ / 8) * 16;
    places[1] = places[0] ^ 4 * 16;
    hw::pin(places);
    device::compute_now(from);
    for_each_live_row([&](uint32_t source) { return from + uint64_t{source} * pitch; },
                      [&](uint32_t row, const std::byte* vector) {
                        hw::copy_vector(rows + places[row / 4 % 2] + row * kStep, vector, byte < row_bytes);
                      });
  }

  // For the next kScaleSteps steps, which lie along each row's eight lanes.
  NC_DEVICE void copy_scales(const Tile& tile, uint32_t first_step) {
    const uint32_t step = first_step + lane_ % kScaleSteps;
    const bool wanted = step < work_.end_step;
    const auto column_of = [step](const problem::Operand& operand) {
      return operand.scale.data +
             sizeof(float) * (step * kStep >> operand.log2_block_columns) * operand.scale_grid.column_stride;
    };
    const auto scale_in = [](const std::byte* column, const problem::Operand& operand, uint32_t matrix,
                             uint32_t row) {
      return column + uint64_t{operand.scale_row(matrix, row)} * (4 * operand.scale_grid.row_stride);
    };
    ScaleSlot<C::kTokens>& slot = storage_.scales[(slot_ + lane_ % kScaleSteps) % kSlots];
    const std::byte* column = column_of(problem_.a);
    device::compute_now(column);
    for_each_live_row([&](uint32_t source) { return scale_in(column, problem_.a, 0, source); },
                      [&](uint32_t row, const std::byte* scale) {
                        hw::copy_word(slot.tokens + first_row_ + lane_ / 8 + row, scale, wanted);
                      });
    const uint32_t half = lane_ / 8 % 2;
    const WeightRow place = WeightRow::of<C::kChannels>(problem_.gated, tile, half * C::kChannels / 2);
    const problem::Operand& w = problem_.w[place.projection];
    hw::copy_word(slot.halves + half,
                  scale_in(column_of(w), w, tile.weight, formats::smaller(place.row, problem_.n - 1)),
                  wanted && first_row_ == 0 && lane_ < 16);
  }

  C::Storage& storage_;
  const BlockShare<C>& work_;
  const problem::Linear& problem_;
  uint32_t first_row_;
  uint32_t lane_ = device::lane_index();
  int live_ = 0;  // of this warp's rows
  uint32_t slot_ = 0;
  PipelineState<C::kStages> state_;
};

}  // namespace narrowcast::kernels::sm90
