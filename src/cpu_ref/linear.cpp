// Matrix products in double precision, which every back end's error is measured against.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>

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

// Up to kSide rows of one of an operand's matrices.
struct Rows {
  uint32_t matrix = 0;
  uint32_t count = 0;
  std::array<uint32_t, kSide> index{};

  Rows(uint32_t of_matrix, uint32_t first, uint32_t end)
      : matrix(of_matrix), count(std::min(kSide, end - first)) {
    std::iota(index.begin(), index.end(), first);
  }
};

// Indexed by column, then row. Cells past an edge are zero.
Square dequantized(const Operand& operand, const Rows& rows, uint32_t first_column, uint32_t columns) {
  Square values{};
  for (uint32_t i = 0; i < rows.count; ++i) {
    const uint32_t row = rows.index[i];
    const uint64_t index = operand.scale_index(rows.matrix, {row, first_column});
    const double scale = (operand.scale ? double{read_float(operand.scale, index)} : 1.0) *
                         read_global_scale(operand.global_scale_of(rows.matrix));
    const double offset = operand.offset ? operand.offset_sign() * read_float(operand.offset, index) : 0;
    for (uint32_t column = first_column; column < std::min(first_column + kDepth, columns); ++column)
      values[column - first_column][i] = (code_value(operand, rows.matrix, {row, column}) + offset) * scale;
  }
  return values;
}

// Indexed by token, then channel.
Square sums(const problem::Linear& problem, const Operand& w, const Rows& tokens, const Rows& channels) {
  Square result{};
  for (uint32_t k = 0; k < problem.k; k += kDepth) {
    const Square x = dequantized(problem.a, tokens, k, problem.k);
    const Square y = dequantized(w, channels, k, problem.k);
    for (uint32_t i = 0; i < tokens.count; ++i) {
      for (uint32_t depth = 0; depth < kDepth; ++depth) {
        for (uint32_t j = 0; j < kSide; ++j) result[i][j] += x[depth][i] * y[depth][j];
      }
    }
  }
  return result;
}

double biased(const problem::Weight& w, double sum, uint32_t matrix, uint32_t channel) {
  return sum * w.multiplier + (w.bias ? read_float(w.bias_of(matrix), channel) : 0);
}

uint32_t output_bits(const problem::Linear& problem, float value, uint32_t channel) {
  if (!formats::holds_codes(problem.out_dtype)) return formats::from_float(problem.out_dtype, value);
  const auto of_channel = [channel](const problem::ChannelValues& values) {
    return values.array ? read_float(values.array, channel * values.stride) : values.value;
  };
  return formats::encode(formats::format_of(problem.out_dtype),
                         value / of_channel(problem.out_scale) + of_channel(problem.out_offset));
}

void write_square(const problem::Linear& problem, const Rows& tokens, const Rows& channels,
                  uint32_t out_row) {
  const Square gate = sums(problem, problem.w[0], tokens, channels);
  const Square up = problem.gated ? sums(problem, problem.w[1], tokens, channels) : Square{};
  for (uint32_t i = 0; i < tokens.count; ++i) {
    const problem::Array row{problem.out.row(out_row + i), problem.out_dtype};
    for (uint32_t j = 0; j < channels.count; ++j) {
      const uint32_t channel = channels.index[j];
      const double first = biased(problem.w[0], gate[i][j], channels.matrix, channel);
      const double value = problem.gated ? gated(problem.activation, problem.swiglu, first,
                                                 biased(problem.w[1], up[i][j], channels.matrix, channel))
                                         : activated(problem.activation, problem.swiglu, first);
      write_bits(row, channel, output_bits(problem, static_cast<float>(value), channel));
    }
  }
}

void write_batch(const problem::Linear& problem, const Rows& channels) {
  const uint32_t batch = channels.matrix;
  for (uint32_t token = 0; token < problem.m; token += kSide)
    write_square(problem, {batch, token, problem.m}, channels, batch * problem.out_matrix_rows + token);
}

void write_segment(const problem::Linear& problem, const Rows& channels) {
  const problem::Segments& segments = problem.segments;
  const int64_t start = segments.starts[channels.matrix];
  const int64_t end = std::min<int64_t>(start + segments.counts[channels.matrix], problem.m);
  for (int64_t row = start; row >= 0 && row < end; row += kSide) {
    Rows tokens(0, row, end);
    for (uint32_t i = 0; segments.sources != nullptr && i < tokens.count; ++i)
      tokens.index[i] = std::min<uint32_t>(segments.sources[row + i], segments.input_rows - 1);
    write_square(problem, tokens, channels, row);
  }
}

}  // namespace

void run(const Context& context, const problem::Linear& problem) {
  const auto across = static_cast<uint32_t>(formats::ceil_div(problem.n, kSide));
  const int64_t rows = int64_t{problem.grouped ? 1 : problem.batches} * problem.m;
  for_each_row(context, across, rows * problem.k, [&](uint32_t column) {
    for (uint32_t batch = 0; batch < problem.batches; ++batch)
      (problem.grouped ? write_segment : write_batch)(problem, {batch, column * kSide, problem.n});
  });
}

}  // namespace narrowcast::cpu_ref
