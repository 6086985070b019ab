// The operations that reduce nothing.
#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "cpu_ref/loops.hpp"
#include "cpu_ref/reference.hpp"
#include "narrowcast/formats/element.hpp"

namespace narrowcast::cpu_ref {
namespace {

void decode_run(Format format, const std::byte* codes, std::span<float> values) {
  std::array<uint8_t, kRun> unpacked;
  if (formats::is_packed(format)) {
    for (size_t i = 0; i < values.size(); ++i)
      unpacked[i] = (read<uint8_t>(codes + i / 2) >> (i % 2 * 4)) & 0xF;
  } else {
    std::memcpy(unpacked.data(), codes, values.size());
  }
  with_format(format, [&](auto constant) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = formats::decode(constant, unpacked[i]);
  });
}

// The values share one scale.
void dequantize_run(const problem::Dequantize& problem, formats::Cell first, std::span<float> values) {
  const uint64_t offset = problem.scale_grid.offset(problem.blocks.scale_of(first));
  const float scale = read_float(problem.scales.scale, offset);
  const float global_scale = read_global_scale(problem.scales.global_scale);
  float addend = -0.0F;  // adding this changes no value, not even the sign of a zero
  if (problem.scales.zero_point) addend = -read_float(problem.scales.zero_point, offset);
  if (problem.offset) addend = read_float(problem.offset, offset);

  decode_run(problem.format, problem.codes.at(first.row, formats::code_bytes(problem.format, first.column)),
             values);
  std::byte* out = problem.out.at(first.row, uint64_t{first.column} * size_of(problem.dtype));
  with_constant<DType::fp32, DType::fp16, DType::bf16>(problem.dtype, [=](auto dtype) {
    for (float& value : values) value = formats::dequantized(value + addend, scale, global_scale, dtype);
    for (size_t i = 0; i < values.size(); ++i)
      write_bits({out, dtype}, i, formats::from_float(dtype, values[i]));
  });
}

}  // namespace

void run(const Context& context, const problem::Dequantize& problem) {
  const uint32_t step = std::min(kRun, 1U << problem.blocks.log2_block_columns);
  for_each_row(context, problem.rows, problem.columns, [&](uint32_t row) {
    std::array<float, kRun> buffer;
    for (uint32_t column = 0; column < problem.columns; column += step) {
      dequantize_run(problem, {row, column},
                     std::span(buffer).first(std::min(step, problem.columns - column)));
    }
  });
}

void run(const Context& context, const problem::CopyScales& problem) {
  write_padding(problem.to, problem.to_grid);
  for_each_row(context, problem.to_grid.rows, problem.to_grid.columns, [&](uint32_t row) {
    for (uint32_t column = 0; column < problem.to_grid.columns; ++column) {
      const uint32_t bits = read_bits(problem.from, problem.from_grid.offset({row, column}));
      write_bits(problem.to, problem.to_grid.offset({row, column}),
                 problem.doubled ? formats::doubled_scale(problem.from.dtype, bits) : bits);
    }
  });
}

void run(const Context& context, const problem::FnuzCodes& problem) {
  for_each_row(context, problem.rows, problem.columns, [&](uint32_t row) {
    for (uint32_t column = 0; column < problem.columns; ++column) {
      const uint32_t code = formats::fnuz_code(read<uint8_t>(problem.from.row(row) + column));
      write(problem.to.row(row) + column, static_cast<uint8_t>(code));
    }
  });
}

}  // namespace narrowcast::cpu_ref
