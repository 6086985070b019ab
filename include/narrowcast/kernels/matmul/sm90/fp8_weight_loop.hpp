// A warpgroup's sums over K, for FP8 tokens and 4-bit weights that it decodes to FP8.
//
// An int4 weight's scale multiplies each step's sums as they are promoted. An MXFP4 weight's scales are
// folded into its bytes. A panel with a row that does not fold has its sums promoted after each group
// instead.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/wgmma.hpp"
#include "narrowcast/kernels/matmul/sm90/consumer.hpp"
#include "narrowcast/kernels/matmul/sm90/fp8_decoders.hpp"
#include "narrowcast/kernels/matmul/sm90/weight_only_config.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
class Fp8WeightLoop {
  static constexpr bool kFolds = C::kDecoding == Decoding::e2m1;
  using Weights = uint32_t[8];  // of a unit, which is two groups of 32 columns with an MMA each

  struct Step {
    Weights weights[2];
    device::FloatPair factors;
  };

 public:
  NC_DEVICE Fp8WeightLoop(C::Storage& storage, const BlockShare<C>& work, const AccumulatorLayout<C>& layout)
      : storage_(storage),
        work_(work),
        layout_(layout),
        ring_(storage, work, layout),
        place_(layout.warp, layout.lane) {}

  // With kNarrowsMmas, the MMAs are only as wide as the tile's live `tokens` need.
  NC_DEVICE void run(Sums<C>& sums, uint32_t tokens = C::kTokens) {
    const problem::Operand& w = work_.args.problem.w[0];
    const typename C::Panel& panel = storage_.stages[ring_.stage()].panels[layout_.panel()];
    const uint32_t row = layout_.row(0, 0) % formats::kPanelRows;
    const uint32_t group = layout_.slice() * kStep >> (kFolds ? 5 : w.log2_block_columns);
    codes_ = panel.codes + layout_.slice() * 2 * C::kUnitBytes;
    scales_ = panel.scales + (group * formats::kPanelRows + row) *
                                 (kFolds ? 1 : work_.args.group_scale_bytes / formats::kPanelRows);
    const int steps = steps_of_slice(work_, layout_);
    if (C::kSlices > 1 && steps <= 0) return clear(sums);
    ring_.wait();
    if constexpr (kFolds) {
      if (!fold(panel.scales + C::kExponentsAt + row)) return run_group_by_group(sums, steps);
    }
    if constexpr (C::kPromotion == Promotion::none) {
      run_without_promotion(sums, steps);
    } else {
      constexpr int kNarrowest = C::kSplitK ? 16 : 32;
      run_from_width<kNarrowsMmas<C> ? kNarrowest : C::kColumns>(sums, steps, tokens);
    }
  }

 private:
  static NC_DEVICE void clear(Sums<C>& sums) {
    NC_UNROLL
    for (float& sum : sums[0]) sum = 0;
  }

  static NC_DEVICE float of_row(device::FloatPair factors, int sum) {
    return sum / 2 % 2 == 0 ? factors.low : factors.high;
  }

  NC_DEVICE bool fold(const std::byte* exponents) {
    bool refuses = false;
    NC_UNROLL
    for (int row = 0; row < 2; ++row) {
      const uint32_t exponent = device::load_shared<uint8_t>(exponents + row);
      refuses |= exponent == problem::kNoFold;
      large_[row] = kLargeFp4 - exponent * kDoubling;
      (row == 0 ? factors_.low : factors_.high) = e2m1_unit(exponent);
    }
    return !hw::any_in_warpgroup(layout_.warp / 4, refuses);
  }

  NC_DEVICE uint32_t exponent_of(int group, int row) const {
    return device::load_shared<uint8_t>(scales_ + group * formats::kPanelRows + row);
  }

  // What the sums of this stage's step are multiplied by.
  NC_DEVICE device::FloatPair step_factors() const {
    if constexpr (kFolds) return factors_;
    const problem::Operand& w = work_.args.problem.w[0];
    const auto [low, high] = load_scale_pair(w.blockwise() ? w.scale.dtype : DType::none, scales_);
    return {low * kInt4Unit, high * kInt4Unit};
  }

  template <bool Folded = true>
  NC_DEVICE void decode(int unit, Weights& weights) const {
    const UnitCodes codes(codes_ + unit * C::kUnitBytes, place_);
    NC_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2;
      const int row = i % 2;
      const uint32_t bytes = codes.bytes(half, row, place_);
      const uint32_t large =
          kFolds && Folded ? large_[row] + exponent_of(2 * unit + half, row) * kDoubling : kLargeFp4;
      const device::Words<2> eight = kFolds ? e2m1_as_e4m3(bytes, large) : int4_as_e4m3(bytes);
      weights[4 * half + row] = eight.word[0];
      weights[4 * half + 2 + row] = eight.word[1];
    }
    hw::pin(weights);
  }

  NC_DEVICE uint64_t tokens_of(int first, int group) const {
    return ring_.tokens.descriptor(first * kStep + 32 * group);
  }

  template <int Width, bool Adds>
  NC_DEVICE void start(hw::Accumulator<Width>& accumulator, const Weights& weights, int first,
                       int unit) const {
    hw::mma_async<DType::e4m3, Width, Adds>(accumulator, weights, tokens_of(first, 2 * unit));
    hw::mma_async<DType::e4m3, Width>(accumulator, weights + 4, tokens_of(first, 2 * unit + 1));
  }

  // While the other warpgroup's MMAs use the registers, an addition takes two cycles and an FMA three.
  template <int Width, bool Scaled>
  static NC_DEVICE void promote(Sums<C>& sums, hw::Accumulator<Width>& partial, int first,
                                device::FloatPair factors) {
    hw::pin(partial);
    NC_UNROLL
    for (int i = 0; i < Width / 2; ++i) {
      float& sum = sums[0][first / 2 + i];
      const float value = formats::float_of(partial[i]);
      sum = Scaled ? fmaf(value, of_row(factors, i), sum) : sum + value;
    }
  }

  NC_DEVICE uint32_t advance() {
    const uint32_t left = ring_.advance();
    codes_ += ring_.moved_bytes();
    scales_ += ring_.moved_bytes();
    return left;
  }

  template <int Width>
  NC_DEVICE void run_from_width(Sums<C>& sums, int steps, uint32_t tokens) {
    if constexpr (Width < C::kColumns) {
      if (tokens > Width) return run_from_width<Width + formats::smaller(Width, 32)>(sums, steps, tokens);
    }
    clear(sums);
    if constexpr (C::kLone) {
      run_decoding_ahead<Width>(sums, steps);
    } else {
      run_promoting<Width>(sums, steps);
    }
    if constexpr (kFolds) {
      NC_UNROLL
      for (int i = 0; i < Width / 2; ++i) sums[0][i] *= of_row(factors_, i);
    }
  }

  NC_DEVICE void decode(Step& step) const {
    decode(0, step.weights[0]);
    decode(1, step.weights[1]);
    step.factors = step_factors();
  }

  // The next step is decoded while this one is multiplied.
  template <int Width>
  NC_DEVICE void run_decoding_ahead(Sums<C>& sums, int steps) {
    hw::Accumulator<Width> partial;
    const auto multiply = [&](const Step& step, Step& next) {
      hw::mma_fence();
      start<Width, false>(partial, step.weights[0], 0, 0);
      start<Width, true>(partial, step.weights[1], 0, 1);
      hw::mma_commit();
      const uint32_t stage = advance();
      if (--steps > 0) {
        ring_.wait();
        decode(next);
      }
      hw::mma_wait<0>();
      ring_.release(stage);
      promote<Width, !kFolds>(sums, partial, 0, step.factors);
      return steps > 0;
    };
    Step even;
    Step odd;
    decode(even);
    NC_NO_UNROLL
    while (multiply(even, odd) && multiply(odd, even)) {
    }
  }

  // Registers hold the partial sums of only 128 tokens, so more take two turns with the same weights.
  template <int Tokens>
  NC_DEVICE void run_promoting(Sums<C>& sums, int steps) {
    constexpr int kWidth = Tokens > 128 ? Tokens / 2 : Tokens;
    uint32_t partial[kWidth / 2];  // nvcc 12.4 fails on hw::Accumulator of a local constant
    bool arrived = true;
    NC_NO_UNROLL
    do {
      if (!arrived) ring_.wait();
      Step step;
      decode(step);
      NC_UNROLL
      for (int first = 0; first < Tokens; first += kWidth) {
        const bool last = first + kWidth == Tokens;
        hw::mma_fence();
        start<kWidth, false>(partial, step.weights[0], first, 0);
        start<kWidth, true>(partial, step.weights[1], first, 1);
        hw::mma_commit();
        const uint32_t stage = last ? advance() : 0;
        if (last) arrived = ring_.arrived();
        hw::mma_wait<0>();
        if (last) ring_.release(stage);
        promote<kWidth, !kFolds>(sums, partial, first, step.factors);
      }
    } while (--steps > 0);
  }

  NC_DEVICE void run_without_promotion(Sums<C>& sums, int steps) {
    hw::Accumulator<C::kColumns> accumulator{};
    Weights weights[2];
    uint32_t previous = 0;
    NC_NO_UNROLL
    do {
      ring_.wait();
      NC_UNROLL
      for (int unit = 0; unit < 2; ++unit) {
        decode(unit, weights[unit]);
        hw::mma_fence();
        start<C::kColumns, true>(accumulator, weights[unit], 0, unit);
        hw::mma_commit();
        hw::mma_wait<1>();
        if (unit == 0 && previous != 0) ring_.release(previous);
      }
      previous = advance();
    } while (--steps > 0);
    hw::mma_wait<0>();
    ring_.release(previous);
    hw::pin(accumulator);
    NC_UNROLL
    for (int i = 0; i < C::kColumns / 2; ++i)
      sums[0][i] = formats::float_of(accumulator[i]) * of_row(factors_, i);
  }

  // Narrow MMAs leave registers to the other loops.
  NC_DEVICE void run_group_by_group(Sums<C>& sums, int steps) {
    constexpr int kWidth = formats::smaller(C::kColumns, C::kColumns > 128 ? 64 : 128);
    clear(sums);
    NC_NO_UNROLL
    do {
      ring_.wait();
      NC_NO_UNROLL
      for (int unit = 0; unit < 2; ++unit) {
        Weights weights;
        decode<false>(unit, weights);
        NC_UNROLL
        for (int half = 0; half < 2; ++half) {
          const int group = 2 * unit + half;
          const device::FloatPair factors{e2m1_unit(exponent_of(group, 0)), e2m1_unit(exponent_of(group, 1))};
          NC_UNROLL
          for (int first = 0; first < C::kColumns; first += kWidth) {
            uint32_t partial[kWidth / 2];  // nvcc 12.4 fails on hw::Accumulator of a local constant
            hw::mma_fence();
            hw::mma_async<DType::e4m3, kWidth, false>(partial, weights + 4 * half, tokens_of(first, group));
            hw::mma_commit();
            hw::mma_wait<0>();
            promote<kWidth, true>(sums, partial, first, factors);
          }
        }
      }
      ring_.release(advance());
    } while (--steps > 0);
  }

  C::Storage& storage_;
  const BlockShare<C>& work_;
  AccumulatorLayout<C> layout_;
  Consumer<C> ring_;
  UnitCodes::Place place_;
  const std::byte* codes_ = nullptr;
  const std::byte* scales_ = nullptr;
  uint32_t large_[2]{};          // for each row: kLargeFp4, less a doubling for each of its exponent
  device::FloatPair factors_{};  // of the two rows' sums
};

}  // namespace narrowcast::kernels::sm90
