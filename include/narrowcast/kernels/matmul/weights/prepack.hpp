// Moves a weight into the prepacked layout, or out of it. A thread has one word of codes, or one scale.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/kernels/matmul/weights/arguments.hpp"

namespace narrowcast::kernels {

struct PanelRow {
  uint32_t batch;
  uint32_t row;

  static NC_DEVICE PanelRow first_of(const problem::Prepack& problem, uint32_t panel) {
    const uint32_t panels = (problem.n + formats::kPanelRows - 1) / formats::kPanelRows;
    return {panel / panels, panel % panels * formats::kPanelRows};
  }
};

NC_DEVICE void move_word(const problem::Prepack& problem, uint64_t index) {
  const formats::UnitOrder order{problem.plain.format};
  const uint64_t unit = formats::is_packed(order.format) ? index / 512 : index / 1024;
  const auto panel = static_cast<uint32_t>(unit / problem.packed.panels.units);
  const auto first_column =
      static_cast<uint32_t>(unit - uint64_t{panel} * problem.packed.panels.units) * formats::kUnitColumns;
  const PanelRow first = PanelRow::first_of(problem, panel);
  std::byte* address = problem.packed.data.data + 4 * index;
  uint32_t word = problem.unpack ? device::load<uint32_t>(address) : 0;
  // Four bytes of the plain weight, whichever the format.
  NC_UNROLL
  for (uint32_t i = 0; i < 4; ++i) {
    const uint32_t pair = i * order.pairs() / 4;
    const uint32_t second = order.pairs() == 2 ? i % 2 : 0;
    const formats::Cell inside = order.cell_of({static_cast<uint32_t>(index) & (order.words() - 1), pair});
    const formats::Cell cell{first.row + inside.row, first_column + inside.column + second};
    if (cell.row >= problem.n || cell.column >= problem.k) continue;
    std::byte* byte = problem.plain.at(first.batch, cell);
    if (problem.unpack) {
      device::store(byte, static_cast<uint8_t>(order.gather(pair, word) >> 8 * second));
    } else {
      word |= order.spread(pair, uint32_t{device::load<uint8_t>(byte)} << 8 * second);
    }
  }
  if (!problem.unpack) device::store(address, word);
}

NC_DEVICE void move_scale(const problem::Prepack& problem, uint64_t index) {
  const problem::Operand& plain = problem.plain;
  const problem::Operand& packed = problem.packed;
  const auto panel = static_cast<uint32_t>(index / formats::kPanelRows / packed.panels.groups);
  const auto group =
      static_cast<uint32_t>(index / formats::kPanelRows - uint64_t{panel} * packed.panels.groups);
  const PanelRow first = PanelRow::first_of(problem, panel);
  const formats::Cell cell{first.row + static_cast<uint32_t>(index % formats::kPanelRows),
                           group << plain.log2_block_columns};
  const auto move = [&](const problem::Array& of_plain, uint64_t at, const problem::Array& of_packed,
                        uint64_t place) {
    if (!of_plain) return;
    const bool inside = cell.row < problem.n && cell.column < problem.k;
    if (!problem.unpack)
      return device::store_element(of_packed, place, inside ? device::load_element(of_plain, at) : 0);
    if (inside && problem.gives_back(first.batch, cell.row))
      device::store_element(of_plain, at, device::load_element(of_packed, place));
  };
  move(plain.scale, plain.scale_index(first.batch, cell), packed.scale, index);
  move(plain.offset, plain.scale_index(first.batch, cell), packed.offset, index);
  if (!plain.global_scale || cell.row != 0 || group != 0 || !problem.moves_global_scale(first.batch)) return;
  const problem::Array from = (problem.unpack ? packed : plain).global_scale_of(first.batch);
  device::store((problem.unpack ? plain : packed).global_scale_of(first.batch).data,
                device::load<uint32_t>(from.data));
}

template <uint32_t Threads>
NC_KERNEL_OF(Threads, 1)
void prepack_weight(NC_IN_PLACE const PrepackArgs args) {
  const uint64_t index = (args.grid.first_block + device::block_index()) * Threads + device::thread_index();
  device::wait_for_inputs();
  if (index < args.problem.words) {
    move_word(args.problem, index);
  } else if (index - args.problem.words < args.problem.scales) {
    move_scale(args.problem, index - args.problem.words);
  }
}

}  // namespace narrowcast::kernels
