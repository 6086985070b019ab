// A weight-only warpgroup's sums over K. It decodes one unit while the unit before is multiplied.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/device/sm90/wgmma.hpp"
#include "narrowcast/kernels/matmul/sm90/weight_only_config.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
class WeightOnlyLoop {
  static constexpr int kPairs = formats::UnitOrder{C::kFacts.format}.pairs();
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

  // With kNarrowsMmas, the MMAs are only as wide as the tile's live `tokens` need.
  NC_DEVICE void run(Sums<C>& sums, uint32_t tokens = C::kTokens) {
    Accumulator accumulator{};
    // In a persistent kernel the MMAs set the pace, so a loop without scales would only add code.
    // Larger tiles cannot scale their accumulators, so no tile may where all must give the same bytes.
    const bool may_leave_scales =
        C::kSplitK && !(C::Scales::kScalesAccumulator && work_.args.problem.batch_invariant);
    if ((may_leave_scales || C::kFacts.smallest_group == 0) && scales_.suits(ScaleMode::none)) {
      run_as<ScaleMode::none>(accumulator, tokens);
    } else if (C::kSplitK && C::kLone && C::kFacts.offsets && scales_.suits(ScaleMode::symmetric)) {
      run_as<ScaleMode::symmetric>(accumulator, tokens);
    } else if (scales_.suits(ScaleMode::common)) {
      run_as<ScaleMode::common>(accumulator, tokens);
    } else {
      run_as<ScaleMode::any>(accumulator, tokens);
    }
    NC_UNROLL
    for (int i = 0; i < C::kColumns / 2; ++i) sums[0][i] = formats::float_of(accumulator[i]);
  }

 private:
  template <ScaleMode M>
  NC_DEVICE void run_as(Accumulator& accumulator, uint32_t tokens) {
    const typename C::Panel& panel = storage_.stages[ring_.stage()].panels[layout_.panel()];
    codes_ = panel.codes + layout_.slice() * C::kSliceUnits * C::kUnitBytes +
             16 * (layout_.warp % 4 * 32 + layout_.lane);
    scales_at_ = panel.scales + (M == ScaleMode::any ? 0 : scales_.first_scale());
    offsets_at_ = panel.scales + scales_.first_offset();
    if constexpr (kNarrowsMmas<C>) {
      run_from_width<M, C::kColumns / (M == ScaleMode::any ? 2 : 4)>(accumulator, tokens);
    } else if constexpr (C::kSplitK) {
      run_stage_by_stage<M>(accumulator);
    } else {
      run_overlapping_stages<M>(accumulator);
    }
    hw::pin(accumulator);
  }

  // Each width has a loop of its own. None may leave an MMA in flight from one step to the next, or the
  // assembler would wait for every one.
  template <ScaleMode M, int Width>
  NC_DEVICE void run_from_width(Accumulator& accumulator, uint32_t tokens) {
    if constexpr (Width < C::kColumns) {
      constexpr int kNext = Width < 32 || M == ScaleMode::any ? 2 * Width : Width + 16;
      if (tokens > Width) return run_from_width<M, kNext>(accumulator, tokens);
    }
    run_stage_by_stage<M, Width>(accumulator);
  }

  NC_DEVICE uint32_t advance() {
    const uint32_t left = ring_.advance();
    codes_ += ring_.moved_bytes();
    scales_at_ += ring_.moved_bytes();
    offsets_at_ += ring_.moved_bytes();
    return left;
  }

  NC_DEVICE Codes load_codes(int unit) const {
    const auto* parts = reinterpret_cast<const device::Words<4>*>(codes_ + unit * C::kUnitBytes);
    Codes codes;
    NC_UNROLL
    for (int i = 0; i < 4 / kPairs; ++i) codes.parts[i] = parts[i * hw::kWarpgroupThreads];
    return codes;
  }

  template <ScaleMode M>
  NC_DEVICE void load_stage(Codes (&codes)[C::kSliceUnits]) {
    ring_.wait();
    NC_UNROLL
    for (int unit = 0; unit < C::kSliceUnits; ++unit) codes[unit] = load_codes(unit);
    scales_.template load<M>(scales_at_, offsets_at_);
  }

  template <ScaleMode M, int Width = C::kColumns>
  NC_DEVICE void start(Accumulator& accumulator, const Codes& codes, int unit, Weights& weights) {
    NC_UNROLL
    for (int i = 0; i < 16; ++i) {
      weights[i] = scales_.template weights<M>(codes.parts[i / kPairs / 4], i % 2,
                                               unit * formats::kUnitColumns + i / 2 * 8,
                                               storage_.table + layout_.lane);
    }
    if constexpr (by_warp(Width)) {
      multiply_by_warp<Width>(accumulator, weights, unit);
    } else {
      multiply_by_warpgroup<Width>(accumulator, weights, unit);
    }
  }

  // For so few tokens, wgmma takes as long as for 64, and mma.sync is quicker. Its registers have the same
  // layout.
  static constexpr bool by_warp(int width) { return kNarrowsMmas<C> && width <= 16; }

  template <int Width>
  NC_DEVICE void multiply_by_warp(Accumulator& accumulator, const Weights& weights, int unit) const {
    const uint32_t row = layout_.lane % 8;
    NC_UNROLL
    for (int first = 0; first < Width; first += 8) {
      uint32_t* sums = accumulator + first / 2;
      device::Words<4> c{{sums[0], sums[1], sums[2], sums[3]}};
      NC_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint32_t byte =
            (unit * C::kTokens + first + row) * kStep + ((4 * half + layout_.lane / 8) ^ row) * 16;
        const device::Words<4> tokens = hw::load_matrices(ring_.tokens.address() + byte);
        NC_UNROLL
        for (int i = 0; i < 2; ++i) {
          const uint32_t* a = weights + 8 * half + 4 * i;
          c = device::ptx::mma(C::kValues, {{a[0], a[1], a[2], a[3]}},
                               {{tokens.word[2 * i], tokens.word[2 * i + 1]}}, c);
        }
      }
      NC_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] = c.word[i];
    }
  }

  template <int Width>
  NC_DEVICE void multiply_by_warpgroup(Accumulator& accumulator, Weights& weights, int unit) const {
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
  template <ScaleMode M, int Width = C::kColumns>
  NC_DEVICE void run_stage_by_stage(Accumulator& accumulator) {
    constexpr bool kScalesAccumulator = M == ScaleMode::none && C::Scales::kScalesAccumulator;
    // A lone warpgroup reads the next stage while its own MMAs end.
    constexpr bool kLoadsAhead = C::kLone && !by_warp(Width) && !kScalesAccumulator;
    Codes codes[C::kSliceUnits];
    if constexpr (kLoadsAhead) load_stage<M>(codes);
    NC_NO_UNROLL
    for (int left = steps_of_slice(work_, layout_); left > 0; --left) {
      if constexpr (!kLoadsAhead) load_stage<M>(codes);
      Weights weights[C::kSliceUnits];
      Accumulator partial{};
      NC_UNROLL
      for (int unit = 0; unit < C::kSliceUnits; ++unit)
        start<M, Width>(kScalesAccumulator ? partial : accumulator, codes[unit], unit, weights[unit]);
      const uint32_t stage = advance();
      if (kLoadsAhead && left > 1) load_stage<M>(codes);
      if constexpr (by_warp(Width)) {
        hw::sync_warp();
      } else {
        hw::mma_wait<0>();
      }
      ring_.release(stage);
      if constexpr (kScalesAccumulator) {
        if constexpr (!by_warp(Width)) hw::pin(partial);
        NC_UNROLL
        for (int i = 0; i < Width / 2; ++i) {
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
    const int steps = steps_of_slice(work_, layout_);
    hw::pin(accumulator);
    int step = 0;
    NC_NO_UNROLL
    do {
      Codes codes[C::kSliceUnits];
      NC_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int unit = i % C::kSliceUnits;
        if (unit == 0) load_stage<M>(codes);
        start<M>(accumulator, codes[unit], unit, weights[i]);
        hw::mma_wait<1>();
        if (unit == 0 && step + i > 0) ring_.release(previous);
        if (unit == C::kSliceUnits - 1) previous = advance();
      }
      step += 2 / C::kSliceUnits;
    } while (step < steps);
    hw::mma_wait<0>();
    ring_.release(previous);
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
