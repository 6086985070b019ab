// Dynamic scales for blocks that fit in one wave: groups, and short rows.
#pragma once

#include "narrowcast/device/device.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/kernels/quantize/encoder.hpp"
#include "narrowcast/kernels/quantize/pack.hpp"
#include "narrowcast/kernels/quantize/position.hpp"
#include "narrowcast/kernels/quantize/prologue.hpp"
#include "narrowcast/kernels/quantize/scale.hpp"

namespace narrowcast::kernels {

// A row has a power of two of slots for each scale, so a group never straddles waves.
// Those that hold floats would spill in 32 registers, which nvcc aims at unless it is given a number of
// blocks.
template <class R>
NC_KERNEL_OF(device::kMaxThreads, R::kGeneral || R::kInput == Input::smoothed ? 1 : 0)
void quantize_groups(const QuantizeArgs arguments) {
  static_assert(R::kPacks == 1, "a thread has one scale");
  const QuantizeArgs args = R::pin(arguments);
  Cell cells[1];
  locate<R>(block_number(args.grid), args.slots_per_row, cells);
  const Bounds bounds = live_bounds(args);
  Slot slots[1];
  prepare_slots<R>(args, cells, bounds, slots);
  const uint32_t lanes = 1U << args.lanes_log2;
  // An empty row has a scale too, unless the kernel is flat.
  const bool live = R::kFlat ? bounds.contain(cells[0]) : cells[0].row < bounds.rows;
  const bool leader = device::thread_index() % lanes == 0 && live;

  // In one row, the scale's address is short enough to hide behind the load. That pays behind any kernel
  // that does not signal early.
  PackOf<R> pack{};
  const auto load = [&] {
    device::wait_for_inputs();
    pack = load_pack<R>(args.x, slots[0]);
  };
  if (R::kFlat) load();
  const ScaleWriter writer(args, {cells[0].row, (cells[0].column / R::kWidth) >> args.lanes_log2}, leader);
  if (!R::kFlat) load();
  const float global_scale = device::load_global_scale(args.given_global_scale);

  const bool two_sided = args.rule.zero_point;
  const Extent extent = pack.extent(two_sided).across_lanes(lanes, two_sided);
  const BlockScale scale = dynamic_scale<R>(args, extent, global_scale);
  writer.store(scale);
  Encoder<R>(args, scale, extent).template store<1>(&pack, slots);
  store_margins(args);
}

}  // namespace narrowcast::kernels
