// A weight-only warpgroup's sums over K. It decodes one unit while the unit before is multiplied.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/wgmma.hpp"
#include "narrowcast/kernels/matmul/sm90/consumer.hpp"
#include "narrowcast/kernels/matmul/weights/group_scales.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
class WeightOnlyLoop {
  static constexpr int kPairs = formats::UnitOrder{C::kFacts.format}.pairs();
  static constexpr int kChunkBytes = 2 * sizeof(typename C::Panel);
  using Accumulator = hw::Accumulator<C::kColumns>;
  using Weights = uint32_t[16];

  struct Codes {
    device::Words<4> parts[4 / kPairs];
  };

 public:
  NC_DEVICE WeightOnlyLoop(C::Storage& storage, const BlockShare<C>& work, const AccumulatorLayout<C>& layout)
      : storage_(storage),
        work_(work),
        layout_(layout),
        ring_(storage, work, layout),
        scales_(work.args.problem.w[0], layout.slice() * C::kSliceUnits * formats::kUnitColumns,
                layout.row(0, 0) % formats::kPanelRows) {}

  NC_DEVICE void run(Sums<C>& sums) {
    Accumulator accumulator{};
    // In a persistent kernel the MMAs set the pace, so a loop without scales would only add code.
    if ((C::kSplitK || C::kFacts.smallest_group == 0) && scales_.suits(ScaleMode::none)) {
      run_as<ScaleMode::none>(accumulator);
    } else if (scales_.suits(ScaleMode::common)) {
      run_as<ScaleMode::common>(accumulator);
    } else {
      run_as<ScaleMode::any>(accumulator);
    }
    NC_UNROLL
    for (int i = 0; i < C::kColumns / 2; ++i) sums[0][i] = formats::float_of(accumulator[i]);
  }

  // For a warpgroup with two panels. Its MMAs are only as wide as the live tokens need.
  NC_DEVICE void run(Sums<C>& sums, uint32_t tokens) {
    Accumulator accumulators[2]{};
    if (scales_.suits(ScaleMode::common)) {
      run_from_width<ScaleMode::common, 32, 16>(accumulators, tokens);
    } else {
      run_from_width<ScaleMode::any, 64, 64>(accumulators, tokens);
    }
    NC_UNROLL
    for (int chunk = 0; chunk < 2; ++chunk) {
      hw::pin(accumulators[chunk]);
      NC_UNROLL
      for (int i = 0; i < C::kColumns / 2; ++i) sums[chunk][i] = formats::float_of(accumulators[chunk][i]);
    }
  }

 private:
  template <ScaleMode M>
  NC_DEVICE void find_panel() {
    const typename C::Panel& panel = storage_.stages[ring_.stage()].panels[layout_.panel()];
    codes_ = panel.codes + layout_.slice() * C::kSliceUnits * C::kUnitBytes +
             16 * (layout_.warp % 4 * 32 + layout_.lane);
    scales_at_ = panel.scales + (M == ScaleMode::any ? 0 : scales_.first_scale());
    offsets_at_ = panel.scales + scales_.first_offset();
  }

  template <ScaleMode M>
  NC_DEVICE void run_as(Accumulator& accumulator) {
    find_panel<M>();
    if constexpr (C::kSplitK) {
      run_stage_by_stage<M>(accumulator);
    } else {
      run_overlapping_stages<M>(accumulator);
    }
    hw::pin(accumulator);
  }

  NC_DEVICE uint32_t advance() {
    const uint32_t left = ring_.advance();
    codes_ += ring_.moved_bytes();
    scales_at_ += ring_.moved_bytes();
    offsets_at_ += ring_.moved_bytes();
    return left;
  }

  NC_DEVICE Codes load_codes(int unit, int chunk = 0) const {
    const auto* parts =
        reinterpret_cast<const device::Words<4>*>(codes_ + unit * C::kUnitBytes + chunk * kChunkBytes);
    Codes codes;
    NC_UNROLL
    for (int i = 0; i < 4 / kPairs; ++i) codes.parts[i] = parts[i * hw::kWarpgroupThreads];
    return codes;
  }

  template <ScaleMode M, int Width = C::kColumns>
  NC_DEVICE void start(Accumulator& accumulator, const Codes& codes, int unit, Weights& weights) {
    NC_UNROLL
    for (int i = 0; i < 16; ++i) {
      const uint32_t word = codes.parts[i / kPairs / 4].word[i / kPairs % 4];
      weights[i] = scales_.template weights<M>(word, i % kPairs, unit * formats::kUnitColumns + i / 2 * 8,
                                               storage_.table + layout_.lane);
    }
    hw::pin(weights);
    hw::mma_fence();
    NC_UNROLL
    for (int i = 0; i < 4; ++i) {
      hw::mma_async<C::kValues, Width>(accumulator, weights + 4 * i,
                                       ring_.tokens.descriptor(unit * C::kTokens * kStep + 32 * i));
    }
    hw::mma_commit();
  }

  // Memory sets the pace, so each stage goes back as soon as it can.
  template <ScaleMode M>
  NC_DEVICE void run_stage_by_stage(Accumulator& accumulator) {
    // A slice may lie past the end of the last stage, which no producer waits for.
    const uint32_t units = work_.args.problem.w[0].panels.units - 2 * layout_.slice();
    const uint32_t end =
        formats::smaller(work_.end_step, static_cast<int>(units) > 0 ? (units - 1) / C::kStageUnits + 1 : 0);
    constexpr bool kScalesAccumulator = M == ScaleMode::none && C::Scales::kScalesAccumulator;
    NC_NO_UNROLL
    for (int left = static_cast<int>(end - work_.first_step); left > 0; --left) {
      ring_.wait();
      const Codes codes[]{load_codes(0), load_codes(1)};
      Weights weights[2];
      Accumulator partial{};
      scales_.template load<M>(scales_at_, offsets_at_);
      start<M>(kScalesAccumulator ? partial : accumulator, codes[0], 0, weights[0]);
      start<M>(kScalesAccumulator ? partial : accumulator, codes[1], 1, weights[1]);
      const uint32_t stage = advance();
      hw::mma_wait<0>();
      ring_.release(stage);
      if constexpr (kScalesAccumulator) {
        hw::pin(partial);
        NC_UNROLL
        for (int i = 0; i < C::kColumns / 2; ++i) {
          accumulator[i] =
              formats::bits_of(fmaf(formats::float_of(partial[i]), scales_.of_accumulator(i / 2 % 2),
                                    formats::float_of(accumulator[i])));
        }
      }
    }
  }

  // A panel has an even number of units.
  template <ScaleMode M>
  NC_DEVICE void run_overlapping_stages(Accumulator& accumulator) {
    Weights weights[2];
    uint32_t previous = 0;
    NC_NO_UNROLL
    for (uint32_t step = 0; step < work_.end_step; step += 2) {
      NC_UNROLL
      for (int i = 0; i < 2; ++i) {
        ring_.wait();
        const Codes codes = load_codes(0);
        scales_.template load<M>(scales_at_, offsets_at_);
        start<M>(accumulator, codes, 0, weights[i]);
        hw::mma_wait<1>();
        if (step + i > 0) ring_.release(previous);
        previous = advance();
      }
    }
    hw::mma_wait<0>();
    ring_.release(previous);
  }

  // Each width has a loop of its own.
  template <ScaleMode M, int Width, int Stride>
  NC_DEVICE void run_from_width(Accumulator (&accumulators)[2], uint32_t tokens) {
    if constexpr (Width < C::kColumns) {
      if (tokens > Width) return run_from_width<M, Width + Stride, Stride>(accumulators, tokens);
    }
    run_two_panels<M, Width>(accumulators);
  }

  // The second panel is decoded while the first is multiplied, and the first during the other warpgroup's
  // MMAs. If an MMA were in flight from one step to the next, the assembler would wait for each one.
  template <ScaleMode M, int Width>
  NC_DEVICE void run_two_panels(Accumulator (&accumulators)[2]) {
    find_panel<M>();
    uint32_t left = work_.end_step;
    NC_NO_UNROLL
    do {
      ring_.wait();
      const Codes codes[]{load_codes(0, 0), load_codes(0, 1)};
      Weights weights[2];
      NC_UNROLL
      for (int chunk = 0; chunk < 2; ++chunk) {
        scales_.template load<M>(scales_at_ + chunk * kChunkBytes, offsets_at_ + chunk * kChunkBytes);
        start<M, Width>(accumulators[chunk], codes[chunk], 0, weights[chunk]);
      }
      const uint32_t stage = advance();
      hw::mma_wait<0>();
      ring_.release(stage);
    } while (--left > 0);
  }

  C::Storage& storage_;
  const BlockShare<C>& work_;
  AccumulatorLayout<C> layout_;
  Consumer<C> ring_;
  C::Scales scales_;
  const std::byte* codes_ = nullptr;
  const std::byte* scales_at_ = nullptr;
  const std::byte* offsets_at_ = nullptr;
};

}  // namespace narrowcast::kernels::sm90
