// A stable sort of the slots by expert, in one launch and with no atomics. Each expert has a block, and one
// more takes the skipped slots. A block reads every id: those below its expert count towards its start.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/reduce.hpp"
#include "narrowcast/kernels/experts/arguments.hpp"
#include "narrowcast/kernels/experts/slots.hpp"

namespace narrowcast::kernels {

// Calls body(slot, expert) in every lane, for each wave's worth of slots in order. Past `end`, the expert is
// larger than any.
template <class Body>
NC_DEVICE void for_each_slot(const problem::Routing& routing, uint32_t first, uint32_t end, Body body) {
  constexpr uint32_t kInFlight = 8;
  const uint32_t lanes = device::isa().wave_size;
  NC_NO_UNROLL
  for (; first < end; first += kInFlight * lanes) {
    const auto slot = [&](uint32_t i) { return first + i * lanes + device::lane_index(); };
    uint64_t ids[kInFlight];
    uint32_t experts[kInFlight];
    NC_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i) ids[i] = load_id(routing, formats::smaller(slot(i), end - 1));
    NC_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i) experts[i] = expert_with_id(routing, ids[i]);
    NC_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i) body(slot(i), slot(i) < end ? experts[i] : UINT32_MAX);
  }
}

template <class Args>
NC_KERNEL void sort_slots(const Args args) {
  NC_SHARED device::Shared<uint32_t, device::kMaxWaves> lower_counts;  // NOLINT(*-static-initializers)
  NC_SHARED device::Shared<uint32_t, device::kMaxWaves> equal_counts;  // NOLINT(*-static-initializers)
  const problem::Sort& problem = args.problem;
  const auto expert = static_cast<uint32_t>(args.grid.first_block) + device::block_index();
  const uint32_t lane = device::lane_index();
  const uint32_t wave = device::thread_index() / device::isa().wave_size;
  const uint32_t first = wave * args.slots_per_wave;
  const uint32_t end = formats::smaller(first + args.slots_per_wave, problem.slots);
  device::wait_for_inputs();

  uint32_t lower = 0;
  uint32_t equal = 0;
  for_each_slot(problem.routing, first, end, [&](uint32_t /*slot*/, uint32_t other) {
    lower += other < expert ? 1 : 0;
    equal += other == expert ? 1 : 0;
  });
  lower = device::wave_scan(lower).total;
  equal = device::wave_scan(equal).total;
  if (lane == 0) {
    lower_counts.store(wave, lower);
    equal_counts.store(wave, equal);
  }
  device::barrier();

  const bool counted = lane < device::block_size() / device::isa().wave_size;
  const uint32_t start = device::wave_scan(counted ? lower_counts.load(lane) : 0).total;
  const device::WaveScan waves = device::wave_scan(counted ? equal_counts.load(lane) : 0);
  const bool skipped = expert == problem.routing.experts;
  if (device::thread_index() == 0 && !skipped) {
    device::store(problem.starts + expert, start);
    device::store(problem.counts + expert, waves.total);
  }
  if (device::thread_index() == 0 && skipped && problem.live_rows != nullptr)
    device::store(problem.live_rows, start);

  uint32_t next = start + device::shuffle(waves.before, wave);
  if (equal == 0) return;
  for_each_slot(problem.routing, first, end, [&](uint32_t slot, uint32_t other) {
    const uint64_t matches = device::ballot(other == expert);
    if (other == expert) {
      const uint32_t row = next + device::count_bits(matches & ((uint64_t{1} << lane) - 1));
      device::store(problem.sources + row, args.slots_per_token.divide(slot).quotient);
      device::store(problem.slot_rows + slot, skipped ? UINT32_MAX : row);
    }
    next += device::count_bits(matches);
  });
}

}  // namespace narrowcast::kernels
