#include "cpu_ref/prologue.hpp"

#include <cmath>

#include "cpu_ref/activation.hpp"
#include "cpu_ref/loops.hpp"

namespace narrowcast::cpu_ref {

using problem::Array;

void Input::prepare(const Context& context, uint32_t live_rows) {
  if (prologue != problem::Prologue::norm || columns == 0) return;
  norm_factors.resize(live_rows);
  for_each_row(context, live_rows, columns, [&](uint32_t row) {
    double squares = 0;
    for (uint32_t column = 0; column < columns; ++column) {
      float value = read_float({values.row(row), dtype}, column);
      if (adds_residual) {
        const Array sums{residual.row(row), dtype};
        write_bits(sums, column, formats::from_float(dtype, value + read_float(sums, column)));
        value = read_float(sums, column);
      }
      squares += double{value} * value;
    }
    norm_factors[row] = 1 / std::sqrt(squares / columns + eps);
  });
}

void Input::compute(formats::Cell first, std::span<float> run) const {
  const Array row{(adds_residual ? residual : values).row(first.row), dtype};
  for (uint32_t i = 0; i < run.size(); ++i) {
    const uint32_t column = first.column + i;
    const double x = read_float(row, column);
    const double exact =
        prologue == problem::Prologue::gate
            ? gated(activation, swiglu, x, read_float(row, columns + column))
            : x * norm_factors[first.row] * (double{read_float(weight, column)} + weight_offset);
    const uint32_t bits = formats::from_float(dtype, static_cast<float>(exact));
    if (keeps_y) write_bits({y.row(first.row), dtype}, column, bits);
    run[i] = formats::to_float(dtype, bits);
  }
}

}  // namespace narrowcast::cpu_ref
