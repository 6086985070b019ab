// Dequantizes rows of a prepacked weight to 16-bit values. A thread has eight columns of two rows in each of
// a few units, so that a warp writes whole lines.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/kernels/matmul/weights/arguments.hpp"
#include "narrowcast/kernels/matmul/weights/widen.hpp"

namespace narrowcast::kernels {

// `Order` is a format whose codes lie as the weight's do.
template <Format Order>
NC_DEVICE void expand_units(const problem::Expand& problem, uint32_t first_row, uint32_t first_column) {
  constexpr formats::UnitOrder kOrder{Order};
  const problem::Operand& w = problem.w;
  const Format format = Order == Format::e4m3 ? w.format : Order;
  const formats::UnitOrder::Place place = kOrder.place_of({first_row, first_column});
  const std::byte* words =
      w.data.data + 4 * (w.panels.panel_of(0, first_row) * w.panels.units * kOrder.words() + place.word);
  const auto column_of = [&](uint32_t unit) { return first_column + unit * formats::kUnitColumns; };

  // Each of the four threads that share these rows in an MMA has one pair of each row's eight columns.
  uint32_t quarters[kExpandUnits][4]{};
  ScaleAndOffset meanings[kExpandUnits][2]{};
  NC_UNROLL
  for (uint32_t unit = 0; unit < kExpandUnits; ++unit) {
    if (column_of(unit) >= problem.k) continue;
    NC_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      quarters[unit][i] = device::load<uint32_t>(
          words + uint64_t{column_of(unit) / formats::kUnitColumns} * 4 * kOrder.words() + 16 * i);
    }
  }
  NC_UNROLL
  for (uint32_t i = 0; i < 2 * kExpandUnits; ++i) {
    if (column_of(i / 2) < problem.k)
      meanings[i / 2][i % 2] = load_scale_and_offset(w, 0, {first_row + i % 2, column_of(i / 2)}, true);
  }
  const float global_scale = device::load_global_scale(w.global_scale);

  NC_UNROLL
  for (uint32_t i = 0; i < 2 * kExpandUnits; ++i) {
    const uint32_t row = first_row + i % 2 - problem.first_row;
    if (column_of(i / 2) >= problem.k || row >= problem.rows) continue;
    uint64_t codes = 0;
    NC_UNROLL
    for (uint32_t q = 0; q < 4; ++q)
      codes |= uint64_t{kOrder.gather(place.pair + i % 2, quarters[i / 2][q])}
               << 2 * q * formats::code_bits(Order);
    const ScaleAndOffset meaning = meanings[i / 2][i % 2];
    device::store(problem.out.at(row, uint64_t{2} * column_of(i / 2)),
                  widen_vector({{static_cast<uint32_t>(codes), static_cast<uint32_t>(codes >> 32)}}, format,
                               {meaning.scale * global_scale, meaning.offset}, 8, problem.dtype));
  }
}

template <Format Order>
NC_KERNEL_OF(kExpandThreads, 1)
void expand_weight(NC_IN_PLACE const ExpandArgs args) {
  const auto [panel, run] =
      args.runs.divide(static_cast<uint32_t>(args.grid.first_block) + device::block_index());
  const uint32_t row = args.problem.first_row + panel * formats::kPanelRows + device::thread_index() / 8 * 2;
  device::wait_for_inputs();
  expand_units<Order>(args.problem, row,
                      run * kExpandUnits * formats::kUnitColumns + device::thread_index() % 8 * 8);
}

}  // namespace narrowcast::kernels
