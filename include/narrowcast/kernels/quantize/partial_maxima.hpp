// The first pass of a per-tensor scale. Each block writes its own maximum, so nothing is reset or atomic.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/reduce.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/kernels/quantize/extent.hpp"
#include "narrowcast/kernels/quantize/pack.hpp"
#include "narrowcast/kernels/quantize/position.hpp"
#include "narrowcast/kernels/quantize/prologue.hpp"

namespace narrowcast::kernels {

template <class R>
NC_KERNEL void partial_maxima(const QuantizeArgs arguments) {
  const QuantizeArgs args = R::pin(arguments);
  const bool two_sided = args.rule.zero_point;
  uint64_t block = block_number(args.grid);
  Cell cells[R::kPacks];
  locate<R>(block, args.slots_per_row, cells);

  const Bounds bounds = live_bounds(args);
  Slot slots[R::kPacks];
  prepare_slots<R>(args, cells, bounds, slots);

  // The second pass counts on this, and reads the values before its own wait.
  device::wait_for_inputs(device::Next::after_wait);
  Extent extent;
  NC_NO_UNROLL
  do {
    PackOf<R> packs[R::kPacks];
    load_packs<R>(args.x, slots, packs);
    block += args.grid.blocks;
    locate<R>(block, args.slots_per_row, cells);
    prepare_slots<R>(args, cells, bounds, slots);
    extent.include(extent_of(packs, two_sided));
  } while (cells[0].row < bounds.rows);
  extent = extent.across_block(two_sided);

  if (device::thread_index() != 0) return;
  uint32_t* partial = args.partials + block_number(args.grid);
  device::store(partial, extent.above);
  if (two_sided) device::store(partial + args.partial_count, extent.below);
}

// Each wave reads them all, which is quicker than sharing the work through a barrier.
NC_DEVICE uint32_t max_of_partials(const uint32_t* partials, uint32_t count) {
  const uint32_t step = device::isa().wave_size * kPartialsPerLoad;
  uint32_t result = 0;
  NC_NO_UNROLL
  for (uint32_t i = device::lane_index() * kPartialsPerLoad; i < count; i += 2 * step) {
    // Two loads in flight cover a card of up to 256 multiprocessors.
    const uint32_t starts[]{i, i + step < count ? i + step : i};
    NC_UNROLL
    for (const uint32_t start : starts) {
      const auto words = device::load<device::Words<kPartialsPerLoad>>(partials + start);
      NC_UNROLL
      for (const uint32_t word : words.word) result = formats::larger(result, word);
    }
  }
  return device::wave_max(result);
}

NC_DEVICE Extent extent_of_partials(const QuantizeArgs& args) {
  const uint32_t count = args.partial_count;
  return {max_of_partials(args.partials, count),
          args.rule.zero_point ? max_of_partials(args.partials + count, count) : 0};
}

}  // namespace narrowcast::kernels
