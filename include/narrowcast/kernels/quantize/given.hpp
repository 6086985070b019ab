// Quantizes with a scale that needs no look at the values: static, or from a known amax.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/device/streaming.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/kernels/quantize/encoder.hpp"
#include "narrowcast/kernels/quantize/pack.hpp"
#include "narrowcast/kernels/quantize/partial_maxima.hpp"
#include "narrowcast/kernels/quantize/position.hpp"
#include "narrowcast/kernels/quantize/prologue.hpp"
#include "narrowcast/kernels/quantize/scale.hpp"

namespace narrowcast::kernels {

// With partial maxima, every lane of the wave must call.
NC_DEVICE Extent given_extent(const QuantizeArgs& args, Cell scale) {
  if (args.partial_count != 0) return extent_of_partials(args);
  const float amax = device::load_float(args.amax, scale.row);
  return {amax < 0 && formats::is_finite(amax) ? 0 : formats::magnitude_bits(amax)};
}

// A second pass starts only when the values are complete, so it can load them while the first pass ends.
template <class R, Family F>
NC_DEVICE PackOf<R> wait_and_load(const QuantizeArgs& args, const Slot& slot) {
  if constexpr (F == Family::given_amax && !R::kGeneral) {
    if (args.partial_count != 0) {
      PackOf<R> pack{};
      if (slot.count != 0) pack.words = device::load_before_wait<R::kWidth / 2>(slot.values);
      device::wait_for_inputs(device::Next::after_wait);
      return pack;
    }
  }
  device::wait_for_inputs();
  return load_pack<R>(args.x, slot);
}

template <class R, Family F>
NC_DEVICE void quantize_given(QuantizeArgs args) {
  static_assert(R::kPacks == 1, "a thread has one scale");
  if constexpr (!R::kGeneral) args.blocks = {};

  // A second pass runs backwards, to begin with what the first left in the cache.
  const uint64_t block = block_number(args.grid);
  Cell cells[1];
  locate<R>(F == Family::given_amax ? args.grid.blocks - 1 - block : block, args.slots_per_row, cells);
  const Bounds bounds = live_bounds(args);
  Slot slots[1];
  prepare_slots<R>(args, cells, bounds, slots);
  const Cell scale_cell = args.blocks.scale_of(cells[0]);
  const ScaleWriter writer(args, scale_cell, args.blocks.starts_block(cells[0]));

  const auto pack = wait_and_load<R, F>(args, slots[0]);
  const float global_scale = device::load_global_scale(args.given_global_scale);

  // A per-tensor scale is written even if no row is live.
  if (args.blocks.kind == formats::BlockKind::tensor || cells[0].row < bounds.rows) {
    const BlockScale scale = F == Family::given_scale
                                 ? static_scale(args, scale_cell, global_scale)
                                 : dynamic_scale<R>(args, given_extent(args, scale_cell), global_scale);
    writer.store(scale);
    Encoder<R>(args, scale, pack.extent(false)).template store<1>(&pack, slots);
  }
  store_margins(args);
}

// The general one would spill in 32 registers.
template <class R>
NC_KERNEL_OF(device::kMaxThreads, R::kGeneral ? 1 : 0)
void quantize_given_scale(const QuantizeArgs arguments) {
  quantize_given<R, Family::given_scale>(R::pin(arguments));
}

template <class R>
NC_ROOMY_KERNEL void quantize_given_amax(const QuantizeArgs arguments) {
  quantize_given<R, Family::given_amax>(R::pin(arguments));
}

}  // namespace narrowcast::kernels
