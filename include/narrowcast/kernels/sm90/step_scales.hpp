// Block scales, from memory to the sums that they multiply. They have a ring of their own, in groups of
// steps, so that a row's scales come a sector at a time and long before they are needed.
#pragma once

#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/kernels/sm90/consumer.hpp"

namespace narrowcast::kernels::sm90 {

// log2 of the channels that share a staged scale.
template <class C>
NC_DEVICE uint32_t channel_shift(const formats::LinearProblem& problem) {
  if (C::kScaling == Scaling::coarse) return C::kCoarseShift;
  return C::kNarrow && problem.w[0].row_shift != 0 ? 4 : 0;
}

// One warp. Words are copied one by one, so any fp32 layout will do.
template <class C>
class ScaleLoader {
 public:
  NC_DEVICE ScaleLoader(C::Storage& storage, const Schedule<C>& schedule)
      : storage_(storage), schedule_(schedule) {}

  NC_DEVICE void run() {
    schedule_.for_each_tile([&](const Tile& tile) {
      NC_NO_UNROLL
      for (uint32_t step = schedule_.first_step; step < schedule_.end_step; step += kScaleSteps) {
        storage_.scales_empty[group_.stage].wait(group_.parity ^ 1);
        copy_steps(tile, step);
        storage_.scales_full[group_.stage].arrive_after_copies();
        group_.advance();
      }
    });
    hw::wait_for_words();
  }

 private:
  NC_DEVICE void copy_steps(const Tile& tile, uint32_t step) const {
    const formats::LinearProblem& problem = schedule_.args.problem;
    const auto tokens = formats::smaller<uint32_t>(C::kTokens, problem.m - tile.token);
    typename C::ScaleGroup& group = storage_.scales[group_.stage];
    const ScaleBox box = schedule_.args.scale_box;
    if (C::kNarrow || box == ScaleBox::none) {
      copy<C::kTokens, C::kTokenPitch>(problem.a, tile.batch, {tile.token, step}, tokens, 0, group.tokens);
    } else if (lane_ == 0) {
      const uint32_t row = problem.a.scale_row(tile.batch, tile.token);
      storage_.scales_full[group_.stage].expect(sizeof(float) * kScaleSteps * C::kTokens);
      hw::load_box(group.tokens, &schedule_.args.a_scales,
                   box == ScaleBox::by_token ? hw::Corner{step, row, 0} : hw::Corner{row, step, 0},
                   storage_.scales_full[group_.stage], hw::cache_policy(false));
    }
    const uint32_t shift = channel_shift<C>(problem);
    const uint32_t width = problem.gated ? C::kChannels / 2 : C::kChannels;
    const uint32_t rows = formats::smaller(width, problem.n - formats::smaller(problem.n, tile.channel));
    NC_NO_UNROLL
    for (uint32_t i = 0; i < problem.weights(); ++i)
      copy<C::kScaling == Scaling::fine ? C::kChannels : 32, C::kChannelPitch>(
          problem.w[i], tile.batch, {tile.channel, step}, rows, shift, group.channels + (i * width >> shift));
  }

  // The scale of every 2^shift rows, up to `Most` of them. Lanes lie along whichever dimension is contiguous,
  // since each line that a copy touches takes a cycle of shared memory from wgmma.
  template <int Most, int Pitch>
  NC_DEVICE void copy(const formats::Operand& operand, uint32_t batch, formats::Cell first, uint32_t rows,
                      uint32_t shift, float* to) const {
    const uint32_t row_stride = operand.scale_grid.row_stride;
    const uint32_t row_shift = operand.row_shift;
    const uint64_t jump = row_shift == 0 ? uint64_t{32} * row_stride : 0;  // no plan cuts across a scale tile
    const uint32_t count = (rows + (1 << shift) - 1) >> shift;
    const uint32_t steps = schedule_.end_step - first.column;
    const bool along_k = row_stride != 1 || count <= 32 / kScaleSteps;
    const uint32_t rounds = formats::smaller(kScaleSteps, along_k ? (count * kScaleSteps + 31) / 32 : steps);
    const float* matrix = reinterpret_cast<const float*>(operand.scale.data) +
                          uint64_t{operand.scale_row(batch, 0)} * row_stride;
    NC_NO_UNROLL
    for (uint32_t round = 0; round < rounds; ++round) {
      const uint32_t step = along_k ? lane_ % kScaleSteps : round;
      const uint32_t top = along_k ? (32 * round + lane_) / kScaleSteps : lane_;
      const float* column = matrix + uint64_t{(first.column + step) * kStep >> operand.column_shift} *
                                         operand.scale_grid.column_stride;
      float* slot = to + step * Pitch;
      const float* from = column + uint64_t{(first.row + (top << shift)) >> row_shift} * row_stride;
      const int left = step < steps ? static_cast<int>(count - top) : 0;
      NC_UNROLL
      for (int i = 0; i < Most; i += 32, from += jump) hw::copy_word(slot + top + i, from, i < left);
    }
  }

  C::Storage& storage_;
  const Schedule<C>& schedule_;
  uint32_t lane_ = device::thread_index() % 32;
  Cursor<C::kScaleGroups> group_;
};

// What a consumer multiplies one step's sums by. Only about 100 cycles of its work hide behind a product, so
// it carries every address, and loads a step ahead where there are registers for it.
template <class C>
class StepScales {
  static constexpr bool kCoarse = C::kScaling == Scaling::coarse;
  static constexpr int kRowScales = 2 * C::kChunks;
  static constexpr int kColumnScales = kCoarse ? C::kColumns >> C::kCoarseShift : C::kColumns / 4;
  static constexpr bool kAhead = kColumnScales <= 16;

 public:
  NC_DEVICE StepScales(C::Storage& storage, const Args& args, const Seat<C>& seat)
      : storage_(storage), args_(args), seat_(seat) {}

  NC_DEVICE void begin_group() {
    const typename C::ScaleGroup& group = storage_.scales[group_.stage];
    NC_UNROLL
    for (int i = 0; i < kRowScales; ++i) {
      const uint32_t row = seat_.row(i / 2, 2 * i);
      rows_[i] = C::kNarrow ? group.channels + (row >> channel_shift<C>(args_.problem))
                            : group.tokens + row * (by_token() ? kScaleSteps : 1);
    }
    // The shift gives zero. If the assembler knew that lanes agree, it would wait for each load at once.
    const uint32_t column = kCoarse ? seat_.lane >> args_.problem.w[0].row_shift : seat_.column(0);
    columns_ = (C::kNarrow ? group.tokens : group.channels) + column;
    storage_.scales_full[group_.stage].wait(group_.parity);
    if constexpr (kAhead) load();
  }

  NC_DEVICE void begin_step() {
    if constexpr (kAhead) {
      NC_UNROLL
      for (int i = 0; i < kRowScales * kColumnScales; ++i)
        products_[i % kRowScales][i / kRowScales] = of_row_[i % kRowScales] * of_column_[i / kRowScales];
    }
    hw::sync_warp();  // or the assembler puts the loads between two products
    load();           // ahead of a group's last step, this reads what follows it, which goes unused
  }

  NC_DEVICE float add(float total, float sum, int chunk, int i) const {
    const int row = 2 * chunk + i / 2 % 2;
    const int column = kCoarse ? 2 * i >> C::kCoarseShift : i / 4 * 2 + i % 2;
    return fmaf(sum, kAhead ? products_[row][column] : of_row_[row] * of_column_[column], total);
  }

  NC_DEVICE void end_group() {
    hw::sync_warp();
    if (seat_.lane == 0) storage_.scales_empty[group_.stage].arrive();
    group_.advance();
  }

 private:
  NC_DEVICE bool by_token() const { return !C::kNarrow && args_.scale_box == ScaleBox::by_token; }

  NC_DEVICE void load() {
    constexpr int kPitch = C::kNarrow ? C::kChannelPitch : C::kTokenPitch;
    NC_UNROLL
    for (int i = 0; i < kRowScales; ++i) {
      of_row_[i] = *rows_[i];
      rows_[i] += by_token() ? 1 : kPitch;
    }
    NC_UNROLL
    for (int i = 0; i < kColumnScales; ++i) of_column_[i] = columns_[kCoarse ? i : i / 2 * 8 + i % 2];
    columns_ += C::kNarrow ? C::kTokenPitch : C::kChannelPitch;
  }

  C::Storage& storage_;
  const Args& args_;
  Seat<C> seat_;
  Cursor<C::kScaleGroups> group_;
  const float* rows_[kRowScales]{};
  const float* columns_ = nullptr;
  float of_row_[kRowScales]{};
  float of_column_[kColumnScales]{};
  float products_[kRowScales][kColumnScales]{};
};

}  // namespace narrowcast::kernels::sm90
