#include "cpu_ref/producers.hpp"

#include <cmath>
#include <numbers>

#include "cpu_ref/loops.hpp"

namespace narrowcast::cpu_ref {

using formats::Array;

double activated(Activation activation, double x) {
  using std::numbers::pi;
  switch (activation) {
    case Activation::relu: return x < 0 ? 0 : x;
    case Activation::gelu: return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::gelu_tanh: return x / (1 + std::exp(-std::sqrt(8 / pi) * (x + 0.044715 * x * x * x)));
    case Activation::silu: return x / (1 + std::exp(-x));
    default: return x;
  }
}

void Input::prepare(const Context& context, uint32_t live_rows) {
  if (producer != formats::Producer::norm || columns == 0) return;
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

void Input::produce(formats::Cell first, std::span<float> run) const {
  const Array row{(adds_residual ? residual : values).row(first.row), dtype};
  for (uint32_t i = 0; i < run.size(); ++i) {
    const uint32_t column = first.column + i;
    const double x = read_float(row, column);
    const double exact =
        producer == formats::Producer::gate
            ? activated(activation, x) * read_float(row, columns + column)
            : x * norm_factors[first.row] * (double{read_float(weight, column)} + weight_offset);
    const uint32_t bits = formats::from_float(dtype, static_cast<float>(exact));
    if (keeps_y) write_bits({y.row(first.row), dtype}, column, bits);
    run[i] = formats::to_float(dtype, bits);
  }
}

}  // namespace narrowcast::cpu_ref
