// A weight-only warpgroup's sums over K. It decodes one unit while the unit before is multiplied.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/wgmma.hpp"
#include "narrowcast/kernels/sm90/consumer.hpp"
#include "narrowcast/kernels/sm90/group_terms.hpp"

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
  NC_DEVICE WeightOnlyLoop(C::Storage& storage, const Schedule<C>& schedule, const Seat<C>& seat)
      : storage_(storage),
        schedule_(schedule),
        seat_(seat),
        ring_(storage, schedule, seat),
        terms_(schedule.args.problem.w[schedule.args.problem.gated ? seat.panel() : 0], seat) {}

  NC_DEVICE void run(Sums<C>& sums) {
    Accumulator accumulator{};
    if (terms_.suits(Applying::nothing)) {
      run_as<Applying::nothing>(accumulator);
    } else if (terms_.suits(Applying::usual)) {
      run_as<Applying::usual>(accumulator);
    } else {
      run_as<Applying::any>(accumulator);
    }
    NC_UNROLL
    for (int i = 0; i < C::kColumns / 2; ++i) sums[0][i] = formats::float_of(accumulator[i]);
  }

 private:
  template <Applying A>
  NC_DEVICE void run_as(Accumulator& accumulator) {
    const typename C::Panel& panel = storage_.stages[ring_.stage()].panels[seat_.panel()];
    codes_ = panel.codes + seat_.slice() * C::kSliceUnits * C::kUnitBytes +
             16 * (seat_.warp % 4 * 32 + seat_.lane);
    terms_at_ = panel.terms + (A == Applying::any ? 0 : terms_.scale_offset());
    shifts_at_ = panel.terms + terms_.shift_offset();
    if constexpr (C::kNarrow) {
      run_stage_by_stage<A>(accumulator);
    } else {
      run_overlapping_stages<A>(accumulator);
    }
    hw::pin(accumulator);
  }

  NC_DEVICE uint32_t advance() {
    const uint32_t left = ring_.advance();
    codes_ += ring_.moved_bytes();
    terms_at_ += ring_.moved_bytes();
    shifts_at_ += ring_.moved_bytes();
    return left;
  }

  NC_DEVICE Codes load_codes(int unit) const {
    const auto* parts = reinterpret_cast<const device::Words<4>*>(codes_ + unit * C::kUnitBytes);
    Codes codes;
    NC_UNROLL
    for (int i = 0; i < 4 / kPairs; ++i) codes.parts[i] = parts[i * hw::kWarpgroupThreads];
    return codes;
  }

  template <Applying A>
  NC_DEVICE void start(Accumulator& accumulator, const Codes& codes, int unit, Weights& weights) {
    NC_UNROLL
    for (int i = 0; i < 16; ++i) {
      const uint32_t word = codes.parts[i / kPairs / 4].word[i / kPairs % 4];
      weights[i] = terms_.template weights<A>(word, i % kPairs, unit * formats::kUnitColumns + i / 2 * 8,
                                              storage_.table + seat_.lane);
    }
    hw::pin(weights);
    hw::begin_products();
    NC_UNROLL
    for (int i = 0; i < 4; ++i) {
      hw::start_product<C::kValues, C::kColumns>(accumulator, weights + 4 * i,
                                                 ring_.tokens.descriptor(unit * C::kTokens * kStep + 32 * i));
    }
    hw::commit_products();
  }

  // Memory sets the pace, so each stage goes back as soon as it can.
  template <Applying A>
  NC_DEVICE void run_stage_by_stage(Accumulator& accumulator) {
    // A slice may lie past the end of the last stage, which no producer waits for.
    const uint32_t units = schedule_.args.problem.w[0].panels.units - 2 * seat_.slice();
    const uint32_t end = formats::smaller(schedule_.end_step,
                                          static_cast<int>(units) > 0 ? (units - 1) / C::kStageUnits + 1 : 0);
    constexpr bool kScalesSums = A == Applying::nothing && GroupTerms<C>::kScalesSums;
    NC_NO_UNROLL
    for (int left = static_cast<int>(end - schedule_.first_step); left > 0; --left) {
      ring_.wait();
      const Codes codes[]{load_codes(0), load_codes(1)};
      Weights weights[2];
      Accumulator partial{};
      terms_.template load<A>(terms_at_, shifts_at_);
      start<A>(kScalesSums ? partial : accumulator, codes[0], 0, weights[0]);
      start<A>(kScalesSums ? partial : accumulator, codes[1], 1, weights[1]);
      const uint32_t stage = advance();
      hw::wait_for_products<0>();
      ring_.release(stage);
      if constexpr (kScalesSums) {
        hw::pin(partial);
        NC_UNROLL
        for (int i = 0; i < C::kColumns / 2; ++i) {
          accumulator[i] = formats::bits_of(fmaf(formats::float_of(partial[i]), terms_.of_sums(i / 2 % 2),
                                                 formats::float_of(accumulator[i])));
        }
      }
    }
  }

  // A panel has an even number of units.
  template <Applying A>
  NC_DEVICE void run_overlapping_stages(Accumulator& accumulator) {
    Weights weights[2];
    uint32_t previous = 0;
    NC_NO_UNROLL
    for (uint32_t step = 0; step < schedule_.end_step; step += 2) {
      NC_UNROLL
      for (int i = 0; i < 2; ++i) {
        ring_.wait();
        const Codes codes = load_codes(0);
        terms_.template load<A>(terms_at_, shifts_at_);
        start<A>(accumulator, codes, 0, weights[i]);
        hw::wait_for_products<1>();
        if (step + i > 0) ring_.release(previous);
        previous = advance();
      }
    }
    hw::wait_for_products<0>();
    ring_.release(previous);
  }

  C::Storage& storage_;
  const Schedule<C>& schedule_;
  Seat<C> seat_;
  Consumer<C> ring_;
  GroupTerms<C> terms_;
  const std::byte* codes_ = nullptr;
  const std::byte* terms_at_ = nullptr;
  const std::byte* shifts_at_ = nullptr;
};

}  // namespace narrowcast::kernels::sm90
