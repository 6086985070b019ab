// A weight-only warpgroup's sums over K. It decodes one unit while the unit before is multiplied.
#pragma once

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
  NC_DEVICE WeightOnlyLoop(typename C::Storage& storage, const Schedule<C>& schedule, const Seat<C>& seat)
      : storage_(storage),
        schedule_(schedule),
        seat_(seat),
        ring_(storage, schedule, seat),
        terms_(schedule.args.problem.w[schedule.args.problem.gated ? seat.panel() : 0], seat) {}

  NC_DEVICE void run(Sums<C>& sums) {
    Accumulator accumulator{};
    if constexpr (C::kNarrow) {
      run_stage_by_stage(accumulator);
    } else {
      run_overlapping_stages(accumulator);
    }
    hw::pin(accumulator);
    NC_UNROLL
    for (int i = 0; i < C::kColumns / 2; ++i) sums[0][i] = formats::float_of(accumulator[i]);
  }

 private:
  NC_DEVICE const typename C::Panel& panel() const { return storage_.stages[ring_.stage()].panels[seat_.panel()]; }

  NC_DEVICE Codes load_codes(int unit) const {
    const auto* parts = reinterpret_cast<const device::Words<4>*>(panel().codes + (seat_.slice() * C::kSliceUnits + unit) * C::kUnitBytes);
    Codes codes;
    NC_UNROLL
    for (int i = 0; i < 4 / kPairs; ++i) codes.parts[i] = parts[i * hw::kWarpgroupThreads + seat_.warp % 4 * 32 + seat_.lane];
    return codes;
  }

  NC_DEVICE void start(Accumulator& accumulator, const Codes& codes, int unit, Weights& weights) {
    NC_UNROLL
    for (int i = 0; i < 16; ++i) {
      const uint32_t word = codes.parts[i / kPairs / 4].word[i / kPairs % 4];
      weights[i] = terms_.weights(word, i % kPairs, unit * formats::kUnitColumns + i / 2 * 8, storage_.table + seat_.lane);
    }
    hw::pin(weights);
    hw::begin_products();
    NC_UNROLL
    for (int i = 0; i < 4; ++i) {
      hw::start_product<C::kValues, C::kColumns>(accumulator, weights + 4 * i, ring_.tokens.descriptor(unit * C::kTokens * kStep + 32 * i));
    }
    hw::commit_products();
  }

  // Memory sets the pace, so each stage goes back as soon as it can.
  NC_DEVICE void run_stage_by_stage(Accumulator& accumulator) {
    const uint32_t units = schedule_.args.problem.w[0].panels.units;
    NC_NO_UNROLL
    for (uint32_t step = schedule_.first_step; step < schedule_.end_step; ++step) {
      ring_.wait();
      if (C::kSlices == 1 || step * C::kStageUnits + 2 * seat_.slice() < units) {
        const Codes codes[]{load_codes(0), load_codes(1)};
        Weights weights[2];
        terms_.load(panel().terms);
        start(accumulator, codes[0], 0, weights[0]);
        start(accumulator, codes[1], 1, weights[1]);
        hw::wait_for_products<0>();
      }
      ring_.release(ring_.advance());
    }
  }

  // A panel has an even number of units.
  NC_DEVICE void run_overlapping_stages(Accumulator& accumulator) {
    Weights weights[2];
    uint32_t previous = 0;
    NC_NO_UNROLL
    for (uint32_t step = 0; step < schedule_.end_step; step += 2) {
      NC_UNROLL
      for (int i = 0; i < 2; ++i) {
        ring_.wait();
        const Codes codes = load_codes(0);
        terms_.load(panel().terms);
        start(accumulator, codes, 0, weights[i]);
        hw::wait_for_products<1>();
        if (step + i > 0) ring_.release(previous);
        previous = ring_.advance();
      }
    }
    hw::wait_for_products<0>();
    ring_.release(previous);
  }

  typename C::Storage& storage_;
  const Schedule<C>& schedule_;
  Seat<C> seat_;
  Consumer<C> ring_;
  GroupTerms<C> terms_;
};

}  // namespace narrowcast::kernels::sm90
