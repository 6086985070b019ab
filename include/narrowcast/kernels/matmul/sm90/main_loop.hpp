// A consumer warpgroup's sums over K, where both operands are 8-bit.
#pragma once

#include <cstdint>
#include <type_traits>

#include "narrowcast/device/sm90/wgmma.hpp"
#include "narrowcast/kernels/matmul/sm90/block_scales.hpp"
#include "narrowcast/kernels/matmul/sm90/consumer.hpp"
#include "narrowcast/kernels/matmul/sm90/step_scales.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
class MainLoop {
  static constexpr int kSums = C::kColumns / 2;
  using Accumulator = hw::Accumulator<C::kColumns>;

 public:
  NC_DEVICE MainLoop(C::Storage& storage, const BlockShare<C>& work, const AccumulatorLayout<C>& layout)
      : ring_(storage, work, layout),
        scales_(storage, work.args, layout),
        steps_(work.end_step - work.first_step) {}

  NC_DEVICE void run(Sums<C>& sums) {
    if constexpr (C::kPromotion == Promotion::none) {
      run_without_promotion(sums);
    } else {
      run_promoting(sums);
    }
  }

  // For a warpgroup whose rows of this tile are all dead.
  NC_DEVICE void skip() {
    NC_NO_UNROLL
    for (uint32_t step = 0; step < steps_; ++step) {
      ring_.wait();
      ring_.release(ring_.advance());
      if constexpr (C::kScaled) scales_.skip_step();
    }
    arrived_ = false;
  }

 private:
  static NC_DEVICE float as_float(uint32_t sum) {
    return C::kFormat == Format::int8 ? static_cast<float>(static_cast<int32_t>(sum))
                                      : formats::float_of(sum);
  }

  NC_DEVICE void start(Accumulator& accumulator, int chunk, bool add) {
    const hw::SharedRows& rows = C::kSplitK ? ring_.channels : ring_.tokens;
    const hw::SharedRows& columns = C::kSplitK ? ring_.tokens : ring_.channels;
    const uint32_t down = C::kChunksAcross ? 0 : chunk * 64 * kStep;
    const uint32_t across = C::kChunksAcross ? chunk * C::kColumns * kStep : 0;
    NC_UNROLL
    for (uint32_t k = 0; k < kStep; k += 32) {
      hw::mma_async<C::kFormat, C::kColumns>(accumulator, rows.descriptor(down + k),
                                             columns.descriptor(across + k), add || k > 0);
    }
  }

  NC_DEVICE void run_without_promotion(Sums<C>& sums) {
    Accumulator
        accumulators[C::kChunks]{};  // left undefined, they would keep their registers in the epilogue
    uint32_t previous = 0;
    NC_NO_UNROLL
    for (uint32_t step = 0; step < steps_; ++step) {
      ring_.wait();
      hw::mma_fence();
      NC_UNROLL
      for (int chunk = 0; chunk < C::kChunks; ++chunk) start(accumulators[chunk], chunk, true);
      hw::mma_commit();
      if constexpr (C::kSplitK) {
        // Memory sets the pace, so the stage goes back as soon as it can.
        const uint32_t stage = ring_.advance();
        hw::mma_wait<0>();
        ring_.release(stage);
      } else {
        hw::mma_wait<1>();
        if (step > 0) ring_.release(previous);
        previous = ring_.advance();
      }
    }
    hw::mma_wait<0>();
    if constexpr (!C::kSplitK) ring_.release(previous);
    NC_UNROLL
    for (int chunk = 0; chunk < C::kChunks; ++chunk) {
      hw::pin(accumulators[chunk]);
      NC_UNROLL
      for (int i = 0; i < kSums; ++i) sums[chunk][i] = as_float(accumulators[chunk][i]);
    }
  }

  NC_DEVICE void run_promoting(Sums<C>& sums) {
    NC_UNROLL
    for (int i = 0; i < C::kChunks * kSums; ++i) sums[i / kSums][i % kSums] = 0;
    if constexpr (C::kScaled && !C::kGrouped) scales_.begin_tile(steps_);
    promote_steps(steps_, sums);
  }

  // While one warpgroup adds, the other has the tensor core, but for only 256 cycles. So all else that a step
  // needs is done while the warpgroup's own MMA runs.
  NC_DEVICE void promote_steps(uint32_t count, Sums<C>& sums) {
    Accumulator partial;
    NC_NO_UNROLL
    do {
      if (!arrived_) ring_.wait();
      NC_UNROLL
      for (int chunk = 0; chunk < C::kChunks; ++chunk) {
        const bool last = chunk == C::kChunks - 1;
        hw::pin(partial);
        hw::mma_fence();
        start(partial, chunk, false);
        hw::mma_commit();
        if (C::kScaled && chunk == 0) scales_.begin_step();
        const uint32_t stage = last ? ring_.advance() : 0;
        if (last) arrived_ = ring_.arrived();
        hw::mma_wait<0>();
        hw::pin(partial);
        if (last) ring_.release(stage);
        NC_UNROLL
        for (int i = 0; i < kSums; ++i) {
          float& sum = sums[chunk][i];
          sum = C::kScaled ? scales_.add(sum, as_float(partial[i]), chunk, i) : sum + as_float(partial[i]);
        }
      }
    } while (--count > 0);
  }

  Consumer<C> ring_;
  std::conditional_t<C::kGrouped, StepScales<C>, BlockScales<C>> scales_;
  uint32_t steps_;
  bool arrived_ = false;
};

}  // namespace narrowcast::kernels::sm90
