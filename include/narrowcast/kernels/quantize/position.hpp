// Where a thread's work lies.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scale_grid.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"

namespace narrowcast::kernels {

using formats::Cell;

NC_DEVICE uint64_t block_number(const Grid& grid) { return grid.first_block + device::block_index(); }

// The first element of each of this thread's packs. A wave's packs are neighbours, so its accesses coalesce.
// Cells past the end of a row or of the tensor are the caller's to mask.
template <class R>
NC_DEVICE void locate(uint64_t block, const formats::IndexDivisor& slots_per_row, Cell (&cells)[R::kPacks]) {
  const uint64_t first = block * (R::kPacks * device::block_size()) + device::thread_index();
  NC_UNROLL
  for (uint32_t i = 0; i < R::kPacks; ++i) {
    const uint64_t index = first + i * device::block_size();
    const auto [row, slot] = R::kFlat ? formats::IndexDivisor::Result{0, static_cast<uint32_t>(index)}
                                      : slots_per_row.divide(index);
    cells[i] = {row, slot * R::kWidth};
  }
}

struct Bounds {
  uint32_t rows;
  uint32_t columns;

  NC_DEVICE bool contain(Cell cell) const { return cell.row < rows && cell.column < columns; }

  // How many of `width` elements from `cell` on lie inside.
  NC_DEVICE uint32_t count(Cell cell, uint32_t width) const {
    return contain(cell) ? formats::smaller(width, columns - cell.column) : 0;
  }
};

// After this, `output_row` may be called.
NC_DEVICE Bounds live_bounds(const QuantizeArgs& args) {
  const problem::Source& x = args.x;
  if (args.scatter) device::wait_for_inputs();
  if (x.num_rows == nullptr) return {x.rows, x.columns};
  device::wait_for_inputs();
  const auto asked = static_cast<uint32_t>(formats::larger(device::load<int32_t>(x.num_rows), 0));
  return {formats::smaller(asked, x.rows), x.columns};
}

NC_DEVICE uint32_t output_row(const QuantizeArgs& args, uint32_t row) {
  if (row >= args.x.rows) return problem::kNoRow;
  return args.scatter.destination(
      row, [](const std::byte* slot, uint32_t bytes) { return device::load_bits(slot, bytes); });
}

// One pack's place in the input and in the codes.
struct Slot {
  const std::byte* values;
  std::byte* codes;
  uint32_t row;
  uint32_t column;
  uint32_t count;  // of its elements that are inside the bounds
};

template <class R>
NC_DEVICE Slot slot_at(const QuantizeArgs& args, Cell cell, Bounds bounds) {
  const uint32_t count =
      R::kGeneral || R::kRagged ? bounds.count(cell, R::kWidth) : R::kWidth * uint32_t{bounds.contain(cell)};
  const uint32_t byte = formats::code_bytes(args.rule.format, cell.column);
  if (!args.scatter) return {args.x.at(cell), args.codes.at(cell.row, byte), cell.row, cell.column, count};
  const uint32_t row = output_row(args, cell.row);
  if (row == problem::kNoRow) return {args.x.values.data, nullptr, cell.row, cell.column, 0};
  return {args.x.at(cell), args.scatter.codes.row_of(args.codes, row) + byte, cell.row, cell.column, count};
}

// Whatever is worked out before wait_for_inputs() overlaps the previous kernel, and so is free.
template <class R>
NC_DEVICE void prepare_slots(const QuantizeArgs& args, const Cell (&cells)[R::kPacks], Bounds bounds,
                             Slot (&slots)[R::kPacks]) {
  NC_UNROLL
  for (int i = 0; i < R::kPacks; ++i) {
    slots[i] = slot_at<R>(args, cells[i], bounds);
    device::compute_now(slots[i].values);
  }
  device::compute_now(slots[0].codes);
}

}  // namespace narrowcast::kernels
