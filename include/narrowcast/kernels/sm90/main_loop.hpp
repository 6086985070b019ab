// A consumer warpgroup's sums over K, for every format, scaling and tile.
#pragma once

#include <cstdint>

#include "narrowcast/device/sm90/wgmma.hpp"
#include "narrowcast/kernels/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

// In the order of hw::Accumulator.
template <class C>
using Sums = float[C::kChunks][C::kColumns / 2];

// Where a consumer thread's sums lie among wgmma's rows and columns.
template <class C>
struct Seat {
  uint32_t warp;
  uint32_t lane = device::thread_index() % 32;

  NC_DEVICE uint32_t chunk_row(int chunk) const { return (warp / 4 * C::kChunks + chunk) * 64; }
  NC_DEVICE uint32_t warp_row(int chunk) const { return chunk_row(chunk) + warp % 4 * 16; }
  NC_DEVICE uint32_t row(int chunk, int sum) const { return warp_row(chunk) + lane / 4 + sum / 2 % 2 * 8; }
  NC_DEVICE uint32_t column(int sum) const { return sum / 4 * 8 + lane % 4 * 2 + sum % 2; }
};

template <class C>
class MainLoop {
  static constexpr int kSums = C::kColumns / 2;
  using Accumulator = hw::Accumulator<C::kColumns>;

 public:
  NC_DEVICE MainLoop(typename C::Storage& storage, const Schedule<C>& schedule, const Seat<C>& seat)
      : storage_(storage),
        seat_(seat),
        steps_(schedule.end_step - schedule.first_step),
        releases_(seat.lane < (schedule.paired() ? 2 : 1)) {}

  NC_DEVICE void run(Sums<C>& sums) {
    if constexpr (C::kScaling == Scaling::none) {
      run_in_matrix_unit(sums);
    } else {
      run_promoting(sums);
    }
  }

 private:
  static NC_DEVICE float as_float(uint32_t sum) {
    return C::kFormat == Format::int8 ? static_cast<float>(static_cast<int32_t>(sum)) : formats::float_of(sum);
  }

  NC_DEVICE void start(Accumulator& accumulator, int chunk, bool add) {
    const typename C::Stage& first = storage_.stages[0];
    const hw::SharedRows rows((C::kNarrow ? first.channels : first.tokens) + seat_.chunk_row(0) * kStep);
    const hw::SharedRows columns(C::kNarrow ? first.tokens : first.channels);
    NC_UNROLL
    for (uint32_t k = 0; k < kStep; k += 32) {
      const uint32_t offset = cursor_.stage * (sizeof(first) / 16) + k / 16;
      hw::start_product<C::kFormat, C::kColumns>(accumulator, rows.descriptor(offset + chunk * 64 * kStep / 16),
                                                 columns.descriptor(offset), add || k > 0);
    }
  }

  // Both producers of a pair write to the stage, so both must hear.
  NC_DEVICE void release(uint32_t stage) {
    if constexpr (C::kScaled) hw::sync_warp();
    if (!releases_) return;
    if constexpr (C::kNarrow) {
      storage_.empty[stage].arrive();
    } else {
      storage_.empty[stage].arrive_in(seat_.lane);
    }
  }

  NC_DEVICE void run_in_matrix_unit(Sums<C>& sums) {
    Accumulator accumulators[C::kChunks]{};  // if undefined, they would hold their registers in the epilogue
    uint32_t previous = 0;
    NC_NO_UNROLL
    for (uint32_t step = 0; step < steps_; ++step, cursor_.advance()) {
      storage_.full[cursor_.stage].wait(cursor_.parity);
      hw::begin_products();
      NC_UNROLL
      for (int chunk = 0; chunk < C::kChunks; ++chunk) start(accumulators[chunk], chunk, true);
      hw::commit_products();
      hw::wait_for_products<1>();
      if (step > 0) release(previous);
      previous = cursor_.stage;
    }
    hw::wait_for_products<0>();
    release(previous);
    NC_UNROLL
    for (int chunk = 0; chunk < C::kChunks; ++chunk) {
      hw::pin(accumulators[chunk]);
      NC_UNROLL
      for (int i = 0; i < kSums; ++i) sums[chunk][i] = as_float(accumulators[chunk][i]);
    }
  }

  // While one warpgroup adds, the other has the matrix unit.
  NC_DEVICE void run_promoting(Sums<C>& sums) {
    NC_UNROLL
    for (int i = 0; i < C::kChunks * kSums; ++i) sums[i / kSums][i % kSums] = 0;
    Accumulator partial;
    NC_NO_UNROLL
    for (uint32_t step = 0; step < steps_; ++step, cursor_.advance()) {
      storage_.full[cursor_.stage].wait(cursor_.parity);
      NC_UNROLL
      for (int chunk = 0; chunk < C::kChunks; ++chunk) {
        hw::pin(partial);
        hw::begin_products();
        start(partial, chunk, false);
        hw::commit_products();
        promote(partial, chunk, sums[chunk]);
      }
    }
  }

  NC_DEVICE void promote(Accumulator& partial, int chunk, float (&sums)[kSums]) {
    const typename C::StageScales& scales = storage_.scales[cursor_.stage];
    const float* row_scales = C::kNarrow ? scales.channels : scales.tokens;
    const float* column_scales = C::kNarrow ? scales.tokens : scales.channels;
    const bool last = chunk == C::kChunks - 1;
    float of_row[2]{};
    float of_columns[C::kColumns / 16]{};
    if constexpr (C::kScaled) {
      of_row[0] = row_scales[seat_.row(chunk, 0)];
      of_row[1] = row_scales[seat_.row(chunk, 2)];
    }
    if constexpr (C::kScaling == Scaling::coarse) {
      NC_UNROLL
      for (int i = 0; i < C::kColumns / 16; ++i) of_columns[i] = column_scales[i];
    }
    hw::wait_for_products<0>();
    hw::pin(partial);
    if (last && C::kScaling != Scaling::fine) release(cursor_.stage);
    NC_UNROLL
    for (int i = 0; i < kSums; ++i) {
      const float value = as_float(partial[i]);
      if constexpr (C::kScaling == Scaling::whole) {
        sums[i] += value;
      } else if constexpr (C::kScaling == Scaling::coarse) {
        sums[i] = fmaf(value, of_row[i / 2 % 2] * of_columns[i / 8], sums[i]);
      } else {
        sums[i] = fmaf(value * of_row[i / 2 % 2], column_scales[seat_.column(i)], sums[i]);
      }
    }
    if (last && C::kScaling == Scaling::fine) release(cursor_.stage);
  }

  typename C::Storage& storage_;
  Seat<C> seat_;
  uint32_t steps_;
  bool releases_;
  Cursor<C::kStages> cursor_;
};

}  // namespace narrowcast::kernels::sm90
