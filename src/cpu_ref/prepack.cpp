#include <algorithm>
#include <cstdint>
#include <cstring>

#include "cpu_ref/loops.hpp"
#include "cpu_ref/reference.hpp"
#include "narrowcast/problem/folding.hpp"

namespace narrowcast::cpu_ref {
namespace {

using problem::Array;

void move_codes(const problem::Prepack& problem, uint32_t batch, uint32_t row) {
  const formats::UnitOrder order{problem.plain.format};
  const bool packed = formats::is_packed(order.format);
  for (uint32_t column = 0; column < problem.k; column += packed ? 2 : 1) {
    const Array byte{problem.plain.at(batch, {row, column}), DType::uint8};
    const Array word{problem.packed.word_at(batch, {row, column}), DType::int32};
    const uint32_t pair = order.place_of({row, column}).pair;
    const uint32_t shift = column % 2 * 8;
    if (problem.unpack) {
      write_bits(byte, 0, order.gather(pair, read<uint32_t>(word.data)) >> shift & 0xFF);
    } else {
      write_bits(word, 0,
                 read<uint32_t>(word.data) | order.spread(pair, uint32_t{read<uint8_t>(byte.data)} << shift));
    }
  }
}

void move(const problem::Prepack& problem, const Array& plain, uint64_t at, const Array& packed,
          uint64_t place) {
  if (!plain) return;
  std::memcpy(problem.unpack ? plain.at(at) : packed.at(place),
              problem.unpack ? packed.at(place) : plain.at(at), size_of(plain.dtype));
}

}  // namespace

void run(const Context& /*context*/, const problem::Prepack& problem) {
  const problem::Operand& plain = problem.plain;
  const problem::Operand& packed = problem.packed;
  if (!problem.unpack) std::fill_n(packed.data.data, problem.bytes, std::byte{0});
  for (uint32_t batch = 0; batch < problem.batches; ++batch) {
    if (problem.moves_global_scale(batch))
      move(problem, plain.global_scale_of(batch), 0, packed.global_scale_of(batch), 0);
    for (uint32_t row = 0; row < problem.n; ++row) {
      move_codes(problem, batch, row);
      if (!problem.unpack && packed.row_exponents != nullptr) {
        packed.row_exponents[packed.panels.panel_of(batch, row) * formats::kPanelRows +
                             row % formats::kPanelRows] =
            std::byte{problem::row_exponent(problem, batch, row, read<uint8_t>)};
      }
      for (uint32_t group = 0; group < plain.scale_grid.columns; ++group) {
        const formats::Cell cell{row, group << plain.log2_block_columns};
        move(problem, plain.scale, plain.scale_index(batch, cell), packed.scale,
             packed.scale_index(batch, cell));
        move(problem, plain.offset, plain.scale_index(batch, cell), packed.offset,
             packed.scale_index(batch, cell));
      }
    }
  }
}

}  // namespace narrowcast::cpu_ref
