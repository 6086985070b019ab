// Rewrites a quantized tensor without changing what it means. These move few bytes or run once, and are not
// tuned.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/kernels/quantize/position.hpp"

namespace narrowcast::kernels {

// A thread for each cell of the new layout, padding included.
template <class R>
NC_KERNEL void copy_scales(const CopyScalesArgs args) {
  Cell cells[1];
  locate<R>(block_number(args.grid), args.slots_per_row, cells);
  const Cell cell = cells[0];

  device::wait_for_inputs();
  if (cell.row >= args.to_grid.padded_rows) return;
  uint32_t bits = 0;
  if (Bounds{args.to_grid.rows, args.to_grid.columns}.contain(cell)) {
    bits = device::load_element(args.from, args.from_grid.offset(cell));
    if (args.doubled) bits = formats::doubled_scale(args.from.dtype, bits);
    if (args.to.dtype != args.from.dtype) bits = formats::bits_of(device::to_float(args.from.dtype, bits));
  }
  device::store_element(args.to, args.to_grid.offset(cell), bits);
}

template <class R>
NC_KERNEL void fnuz_codes(const FnuzCodesArgs args) {
  Cell cells[1];
  locate<R>(block_number(args.grid), args.slots_per_row, cells);
  const Cell cell = cells[0];

  device::wait_for_inputs();
  const uint32_t count = Bounds{args.rows, args.columns}.count(cell, R::kWidth);
  if (count == 0) return;
  const uint64_t from = device::load_bytes(args.from.row(cell.row) + cell.column, R::kWidth, count);
  uint64_t to = 0;
  NC_UNROLL
  for (int i = 0; i < R::kWidth; ++i) to |= uint64_t{formats::fnuz_code((from >> (8 * i)) & 0xFF)} << (8 * i);
  device::store_bytes(args.to.row(cell.row) + cell.column, R::kWidth, count, to);
}

}  // namespace narrowcast::kernels
