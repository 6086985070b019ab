// Matrix products in double precision, which every back end's error is measured against.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "cpu_ref/activation.hpp"
#include "cpu_ref/loops.hpp"
#include "cpu_ref/reference.hpp"

namespace narrowcast::cpu_ref {
namespace {

using problem::Operand;

constexpr uint32_t kSide = 16;   // rows of each operand that are decoded together
constexpr uint32_t kDepth = 16;  // which divides every block's width

using Square = std::array<std::array<double, kSide>, kSide>;

double code_value(const Operand& operand, uint32_t batch, formats::Cell cell) {
  if (operand.prepacked()) {
    const formats::UnitOrder order{operand.format};
    const uint32_t codes =
        order.gather(order.place_of(cell).pair, read<uint32_t>(operand.word_at(batch, cell)));
    return formats::decode(operand.format,
                           codes >> (cell.column % 2 * operand.bits()) & ((1 << operand.bits()) - 1));
  }
  const std::byte* address = operand.at(batch, cell);
  if (!operand.quantized()) return formats::to_float(operand.values, read<uint16_t>(address));
  const uint32_t byte = read<uint8_t>(address);
  const bool packed = formats::is_packed(operand.format);
  return formats::decode(operand.format, packed ? byte >> (cell.column % 2 * 4) & 0xF : byte);
}

// Indexed by column, then row. Cells past an edge are zero.
Square dequantized(const Operand& operand, uint32_t batch, formats::Cell first, formats::Cell end) {
  Square values{};
  for (uint32_t row = first.row; row < std::min(first.row + kSide, end.row); ++row) {
    const uint64_t index = operand.scale_index(batch, {row, first.column});
    const double scale = (operand.scale ? double{read_float(operand.scale, index)} : 1.0) *
                         read_global_scale(operand.global_scale);
    const double offset = operand.offset ? operand.offset_sign() * read_float(operand.offset, index) : 0;
    for (uint32_t column = first.column; column < std::min(first.column + kDepth, end.column); ++column)
      values[column - first.column][row - first.row] =
          (code_value(operand, batch, {row, column}) + offset) * scale;
  }
  return values;
}

// Indexed by token, then channel.
Square sums(const problem::Linear& problem, const Operand& w, uint32_t batch, uint32_t token,
            uint32_t channel) {
  Square result{};
  for (uint32_t k = 0; k < problem.k; k += kDepth) {
    const Square x = dequantized(problem.a, batch, {token, k}, {problem.m, problem.k});
    const Square y = dequantized(w, batch, {channel, k}, {problem.n, problem.k});
    for (uint32_t i = 0; i < std::min(kSide, problem.m - token); ++i) {
      for (uint32_t depth = 0; depth < kDepth; ++depth) {
        for (uint32_t j = 0; j < kSide; ++j) result[i][j] += x[depth][i] * y[depth][j];
      }
    }
  }
  return result;
}

double biased(const problem::Weight& w, double sum, uint32_t channel) {
  return sum * w.multiplier + (w.bias ? read_float(w.bias, channel) : 0);
}

uint32_t output_bits(const problem::Linear& problem, float value, uint32_t channel) {
  if (!formats::holds_codes(problem.out_dtype)) return formats::from_float(problem.out_dtype, value);
  const auto of_channel = [channel](const problem::ChannelValues& values) {
    return values.array ? read_float(values.array, channel * values.stride) : values.value;
  };
  return formats::encode(formats::format_of(problem.out_dtype),
                         value / of_channel(problem.out_scale) + of_channel(problem.out_offset));
}

void write_square(const problem::Linear& problem, uint32_t batch, uint32_t token, uint32_t channel) {
  const Square gate = sums(problem, problem.w[0], batch, token, channel);
  const Square up = problem.gated ? sums(problem, problem.w[1], batch, token, channel) : Square{};
  for (uint32_t i = 0; i < std::min(kSide, problem.m - token); ++i) {
    const problem::Array row{problem.out.row(batch * problem.out_matrix_rows + token + i), problem.out_dtype};
    for (uint32_t j = 0; j < std::min(kSide, problem.n - channel); ++j) {
      const double first = biased(problem.w[0], gate[i][j], channel + j);
      const double value = problem.gated ? gated(problem.activation, problem.swiglu, first,
                                                 biased(problem.w[1], up[i][j], channel + j))
                                         : activated(problem.activation, problem.swiglu, first);
      write_bits(row, channel + j, output_bits(problem, static_cast<float>(value), channel + j));
    }
  }
}

}  // namespace

void run(const Context& context, const problem::Linear& problem) {
  const auto across = static_cast<uint32_t>(formats::ceil_div(problem.n, kSide));
  for_each_row(context, across, int64_t{problem.batches} * problem.m * problem.k, [&](uint32_t column) {
    for (uint32_t batch = 0; batch < problem.batches; ++batch) {
      for (uint32_t token = 0; token < problem.m; token += kSide)
        write_square(problem, batch, token, column * kSide);
    }
  });
}

}  // namespace narrowcast::cpu_ref
