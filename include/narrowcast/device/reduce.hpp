// Maxima and sums across threads. Every thread of the wave or block must call, and every one gets the result.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/formats/bits.hpp"

namespace narrowcast::device {

NC_DEVICE uint32_t lane_index() { return thread_index() % isa().wave_size; }

// Over each run of `lanes` neighbours: a power of two, up to the wave's size.
NC_DEVICE uint32_t lanes_max(uint32_t value, uint32_t lanes) {
  if (lanes == isa().wave_size) return wave_max(value);
  if (isa().wave_reduce && lanes == isa().wave_size / 2) {
    // Two reductions that overlap are quicker than a chain of four shuffles.
    const bool lower = lane_index() < lanes;
    const uint32_t lower_max = wave_max(lower ? value : 0);
    const uint32_t upper_max = wave_max(lower ? 0 : value);
    return lower ? lower_max : upper_max;
  }
  NC_UNROLL
  for (uint32_t mask = 1; mask < isa().wave_size / 2; mask *= 2) {
    if (mask < lanes) value = formats::larger(value, shuffle_xor(value, mask));
  }
  return value;
}

using WaveMaxima = Shared<uint32_t, kMaxWaves>;

// The block is whole waves. `maxima` cannot be used again before another barrier.
NC_DEVICE uint32_t block_max(uint32_t value, WaveMaxima& maxima) {
  const uint32_t last_wave = block_size() / isa().wave_size - 1;
  const uint32_t lane = lane_index();
  value = wave_max(value);
  if (lane == 0) maxima.store(thread_index() / isa().wave_size, value);
  barrier();
  return wave_max(maxima.load(formats::smaller(lane, last_wave)));
}

// Over each run of `lanes` neighbours, in an order that depends on nothing else.
NC_DEVICE float lanes_sum(float value, uint32_t lanes) {
  NC_UNROLL
  for (uint32_t mask = 1; mask < isa().wave_size; mask *= 2) {
    if (mask < lanes) value += formats::float_of(shuffle_xor(formats::bits_of(value), mask));
  }
  return value;
}

struct WaveScan {
  uint32_t before;  // the sum of the lower lanes' values
  uint32_t total;
};

NC_DEVICE WaveScan wave_scan(uint32_t value) {
  WaveScan scan{0, value};
  NC_UNROLL
  for (uint32_t mask = 1; mask < isa().wave_size; mask *= 2) {
    const uint32_t other = shuffle_xor(scan.total, mask);
    scan.before += (lane_index() & mask) != 0 ? other : 0;
    scan.total += other;
  }
  return scan;
}

// How many lanes vote yes.
NC_DEVICE uint32_t wave_count(bool vote) { return count_bits(ballot(vote)); }

// A sum over the block, which is whole waves. A barrier must come between `add` and `total`.
class BlockSum {
 public:
  using Totals = Shared<float, kMaxWaves>;

  NC_DEVICE explicit BlockSum(Totals& totals) : totals_(totals) {
    if (thread_index() >= waves() && thread_index() < kMaxWaves) totals_.store(thread_index(), 0);
  }

  NC_DEVICE void add(float value) const {
    value = lanes_sum(value, isa().wave_size);
    if (lane_index() == 0) totals_.store(thread_index() / isa().wave_size, value);
  }

  // Each lane adds a run of the waves' totals in pairs, as shuffles would, but sooner.
  NC_DEVICE float total() const {
    const uint32_t several = waves() <= 2 * kRun ? 2 : kMaxWaves / kRun;
    const uint32_t runs = waves() <= kRun ? 1 : several;
    float run[kRun];
    NC_UNROLL
    for (uint32_t i = 0; i < kRun; ++i) run[i] = totals_.load((lane_index() & (runs - 1)) * kRun + i);
    return lanes_sum(run[0] + run[1] + (run[2] + run[3]) + (run[4] + run[5] + (run[6] + run[7])), runs);
  }

 private:
  static constexpr uint32_t kRun = 8;
  static NC_DEVICE uint32_t waves() { return block_size() / isa().wave_size; }

  Totals& totals_;
};

}  // namespace narrowcast::device
