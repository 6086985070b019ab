// Block scales, from memory to the sums that they multiply. They have a ring of their own, whose stages hold
// kScaleSteps steps each, so that a row's scales come a sector at a time and long before they are needed.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/kernels/matmul/sm90/consumer.hpp"

namespace narrowcast::kernels::sm90 {

// log2 of the channels that share a staged scale.
template <class C>
NC_DEVICE uint32_t log2_shared_channels(const problem::Linear& problem) {
  if (C::kPromotion == Promotion::tile_scaled) return C::kLog2SharedChannels;
  return C::kSplitK && problem.w[0].log2_block_rows != 0 ? 4 : 0;
}

// One warp runs this. Words are copied one by one, so any fp32 layout will do.
template <class C>
class ScaleLoader {
 public:
  NC_DEVICE ScaleLoader(C::Storage& storage, const BlockWork<C>& work) : storage_(storage), work_(work) {}

  NC_DEVICE void run() {
    work_.for_each_tile([&](const Tile& tile) {
      NC_NO_UNROLL
      for (uint32_t step = work_.first_step; step < work_.end_step; step += kScaleSteps) {
        storage_.scales_empty[state_.stage].wait(state_.parity ^ 1);
        copy_steps(tile, step);
        storage_.scales_full[state_.stage].arrive_after_copies();
        state_.advance();
      }
    });
    hw::wait_for_copies();
  }

 private:
  NC_DEVICE void copy_steps(const Tile& tile, uint32_t step) const {
    const problem::Linear& problem = work_.args.problem;
    typename C::ScaleStage& stage = storage_.scales[state_.stage];
    const ScaleBox box = work_.args.scale_box;
    if (C::kSplitK || box == ScaleBox::none) {
      copy<C::kTokens, C::kTokenPitch>(problem.a, tile.input_matrix, {tile.input_row, step}, tile.rows, 0,
                                       stage.tokens);
    } else if (lane_ == 0) {
      const uint32_t row = problem.a.scale_row(tile.input_matrix, tile.input_row);
      storage_.scales_full[state_.stage].expect(sizeof(float) * kScaleSteps * C::kTokens);
      hw::load_box(stage.tokens, &work_.args.a_scales,
                   box == ScaleBox::by_token ? hw::BoxOrigin{step, row, 0} : hw::BoxOrigin{row, step, 0},
                   storage_.scales_full[state_.stage], hw::cache_policy(false));
    }
    const uint32_t log2_shared = log2_shared_channels<C>(problem);
    const uint32_t width = problem.gated ? C::kChannels / 2 : C::kChannels;
    const uint32_t rows = formats::smaller(width, problem.n - formats::smaller(problem.n, tile.channel));
    NC_NO_UNROLL
    for (uint32_t i = 0; i < problem.projections(); ++i)
      copy<C::kPromotion == Promotion::channel_scaled ? C::kChannels : 32, C::kChannelPitch>(
          problem.w[i], tile.weight, {tile.channel, step}, rows, log2_shared,
          stage.channels + (i * width >> log2_shared));
  }

  // Copies one scale for every 2^log2_shared rows, up to `Most` of them. Lanes lie along whichever dimension
  // is contiguous, since each line that a copy touches takes a cycle of shared memory from wgmma.
  template <int Most, int Pitch>
  NC_DEVICE void copy(const problem::Operand& operand, uint32_t matrix, formats::Cell first, uint32_t rows,
                      uint32_t log2_shared, float* to) const {
    const uint32_t row_stride = operand.scale_grid.row_stride;
    const uint32_t log2_block_rows = operand.log2_block_rows;
    const uint64_t jump =
        log2_block_rows == 0 ? uint64_t{32} * row_stride : 0;  // no plan cuts across a scale tile
    const uint32_t count = (rows + (1 << log2_shared) - 1) >> log2_shared;
    const uint32_t steps = work_.end_step - first.column;
    const bool along_k = row_stride != 1 || count <= 32 / kScaleSteps;
    const uint32_t rounds = formats::smaller(kScaleSteps, along_k ? (count * kScaleSteps + 31) / 32 : steps);
    const float* scales = reinterpret_cast<const float*>(operand.scale.data) +
                          uint64_t{operand.scale_row(matrix, 0)} * row_stride;
    NC_NO_UNROLL
    for (uint32_t round = 0; round < rounds; ++round) {
      const uint32_t step = along_k ? lane_ % kScaleSteps : round;
      const uint32_t top = along_k ? (32 * round + lane_) / kScaleSteps : lane_;
      const float* column = scales + uint64_t{(first.column + step) * kStep >> operand.log2_block_columns} *
                                         operand.scale_grid.column_stride;
      float* slot = to + step * Pitch;
      const float* from =
          column + uint64_t{(first.row + (top << log2_shared)) >> log2_block_rows} * row_stride;
      const int left = step < steps ? static_cast<int>(count - top) : 0;
      NC_UNROLL
      for (int i = 0; i < Most; i += 32, from += jump) hw::copy_word(slot + top + i, from, i < left);
    }
  }

  C::Storage& storage_;
  const BlockWork<C>& work_;
  uint32_t lane_ = device::thread_index() % 32;
  PipelineState<C::kScaleStages> state_;
};

// What a consumer multiplies one step's sums by. All of its work is done while an MMA runs, but only about
// 100 cycles hide there. So it keeps each scale's place, and loads a step ahead where there are registers for
// it.
template <class C>
class BlockScales {
  using Stage = C::ScaleStage;
  static constexpr bool kTileScaled = C::kPromotion == Promotion::tile_scaled;
  static constexpr int kRowScales = 2 * C::kChunks;
  static constexpr int kColumnScales = kTileScaled ? C::kColumns >> C::kLog2SharedChannels : C::kColumns / 4;
  static constexpr bool kAhead = kColumnScales <= 16;
  static constexpr uint32_t kRowPitch = C::kSplitK ? C::kChannelPitch : C::kTokenPitch;
  static constexpr uint32_t kColumnPitch = C::kSplitK ? C::kTokenPitch : C::kChannelPitch;

 public:
  NC_DEVICE BlockScales(C::Storage& storage, const Args& args, const AccumulatorLayout<C>& layout)
      : storage_(storage), arrives_(layout.lane < hw::kArrivingLanes) {
    const bool by_token = !C::kSplitK && args.scale_box == ScaleBox::by_token;
    row_pitch_ = hw::uniform(sizeof(float) * (by_token ? 1 : kRowPitch));
    NC_UNROLL
    for (int i = 0; i < kRowScales; ++i) {
      const uint32_t row = layout.row(i / 2, 2 * i);
      rows_[i] = C::kSplitK ? offsetof(Stage, channels) + 4 * (row >> log2_shared_channels<C>(args.problem))
                            : 4 * row * (by_token ? kScaleSteps : 1);
    }
    // For tile scales this is zero in every lane. If the assembler knew that lanes agree, it would wait for
    // each load at once.
    const uint32_t column = kTileScaled ? layout.lane >> args.problem.w[0].log2_block_rows : layout.column(0);
    columns_ = (C::kSplitK ? 0 : offsetof(Stage, channels)) + 4 * column;
    hw::pin(rows_);
  }

  NC_DEVICE void begin_tile(uint32_t steps) {
    steps_left_ = steps;
    enter_stage();
    if constexpr (kAhead) load();
  }

  // This runs while the step's first MMA does.
  NC_DEVICE void begin_step() {
    multiply();
    hw::sync_warp();  // or the assembler puts the loads between two MMAs
    if constexpr (!kAhead) load();
    if (--stage_steps_ == 0) {
      leave_stage();
      if (steps_left_ == 0) return;
      enter_stage();
    }
    if constexpr (kAhead) load();
  }

  NC_DEVICE float add(float total, float sum, int chunk, int i) const {
    const int row = 2 * chunk + i / 2 % 2;
    const int column = kTileScaled ? 2 * i >> C::kLog2SharedChannels : i / 4 * 2 + i % 2;
    return fmaf(sum, kAhead ? products_[row][column] : of_row_[row] * of_column_[column], total);
  }

 private:
  NC_DEVICE void enter_stage() {
    stage_steps_ = formats::smaller(steps_left_, kScaleSteps);
    steps_left_ -= stage_steps_;
    step_rows_ = step_columns_ = reinterpret_cast<const std::byte*>(&storage_.scales[state_.stage]);
    storage_.scales_full[state_.stage].wait(state_.parity);
  }

  NC_DEVICE void leave_stage() {
    hw::sync_warp();
    if (arrives_) storage_.scales_empty[state_.stage].arrive();
    state_.advance();
  }

  NC_DEVICE void load() {
    NC_UNROLL
    for (int i = 0; i < kRowScales; ++i) of_row_[i] = *reinterpret_cast<const float*>(step_rows_ + rows_[i]);
    const auto* columns = reinterpret_cast<const float*>(step_columns_ + columns_);
    NC_UNROLL
    for (int i = 0; i < kColumnScales; ++i) of_column_[i] = columns[kTileScaled ? i : i / 2 * 8 + i % 2];
    step_rows_ += row_pitch_;
    step_columns_ += sizeof(float) * kColumnPitch;
  }

  NC_DEVICE void multiply() {
    if constexpr (kAhead) {
      NC_UNROLL
      for (int i = 0; i < kRowScales * kColumnScales; ++i) {
        float& product = products_[i % kRowScales][i / kRowScales];
        product = of_row_[i % kRowScales] * of_column_[i / kRowScales];
        device::compute_now(product);
      }
    }
  }

  C::Storage& storage_;
  bool arrives_;
  PipelineState<C::kScaleStages> state_;
  uint32_t stage_steps_ = 0;  // that have not begun
  uint32_t steps_left_ = 0;   // in the tile's later stages

  // This thread's scales lie `rows_` bytes after `step_rows_`, and likewise for the columns.
  uint32_t rows_[kRowScales]{};
  uint32_t columns_ = 0;
  uint32_t row_pitch_ = 0;
  const std::byte* step_rows_ = nullptr;
  const std::byte* step_columns_ = nullptr;

  float of_row_[kRowScales]{};
  float of_column_[kColumnScales]{};
  float products_[kRowScales][kColumnScales]{};
};

}  // namespace narrowcast::kernels::sm90
