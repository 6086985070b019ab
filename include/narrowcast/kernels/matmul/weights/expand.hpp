// Dequantizes rows of a prepacked weight to 16-bit values. A thread has eight columns of two rows in each of
// a few units, so that a warp writes whole lines.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/kernels/matmul/weights/arguments.hpp"
#include "narrowcast/kernels/matmul/weights/widen.hpp"

namespace narrowcast::kernels {

// The type is tested once, so that the loads are all in flight together.
template <class Index, size_t N>
NC_DEVICE void load_floats(const problem::Array& array, Index index_of, float otherwise, float (&values)[N]) {
  const auto load_as = [&](DType dtype) {
    if (!array || array.dtype != dtype) return;
    NC_UNROLL
    for (uint32_t i = 0; i < N; ++i) values[i] = device::load_float({array.data, dtype}, index_of(i));
  };
  NC_UNROLL
  for (float& value : values) value = otherwise;
  load_as(DType::fp32);
  load_as(DType::bf16);
  load_as(DType::fp16);
  load_as(DType::e4m3);
  load_as(DType::e8m0);
  load_as(DType::int32);
}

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
  NC_UNROLL
  for (uint32_t unit = 0; unit < kExpandUnits; ++unit) {
    if (column_of(unit) >= problem.k) continue;
    NC_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      quarters[unit][i] = device::load<uint32_t>(
          words + uint64_t{column_of(unit) / formats::kUnitColumns} * 4 * kOrder.words() + 16 * i);
    }
  }
  const auto index_of = [&](uint32_t i) {
    const uint32_t group = formats::smaller(column_of(i / 2), problem.k - 1) >> w.log2_block_columns;
    return (w.panels.panel_of(0, first_row) * w.panels.groups + group) * formats::kPanelRows +
           first_row % formats::kPanelRows + i % 2;
  };
  float scales[2 * kExpandUnits];
  float offsets[2 * kExpandUnits];
  load_floats(w.scale, index_of, 1, scales);
  load_floats(w.offset, index_of, 0, offsets);
  const float global_scale = device::load_global_scale(w.global_scale);

  NC_UNROLL
  for (uint32_t i = 0; i < 2 * kExpandUnits; ++i) {
    const uint32_t row = first_row + i % 2 - problem.first_row;
    if (column_of(i / 2) >= problem.k || row >= problem.rows) continue;
    const uint32_t pair = kOrder.place_of({i % 2, first_column}).pair;
    uint64_t codes = 0;
    NC_UNROLL
    for (uint32_t q = 0; q < 4; ++q)
      codes |= uint64_t{kOrder.gather(pair, quarters[i / 2][q])} << 2 * q * formats::code_bits(Order);
    device::store(problem.out.at(row, uint64_t{2} * column_of(i / 2)),
                  widen_vector({{static_cast<uint32_t>(codes), static_cast<uint32_t>(codes >> 32)}}, format,
                               {scales[i] * global_scale, offsets[i] * w.offset_sign()}, 8, problem.dtype));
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
