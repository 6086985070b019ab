// Reads any operand, at any alignment, into the 16-byte vectors that the general kernel multiplies.
#pragma once

#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/device/matrix.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/kernels/matmul/epilogue/scales.hpp"
#include "narrowcast/kernels/matmul/weights/plain_vectors.hpp"
#include "narrowcast/kernels/matmul/weights/widen.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::kernels::general {

using Vector = device::Words<4>;

// Reads a prepacked operand, whose padding makes every pair safe to read.
NC_DEVICE Vector gather_vector(const problem::Operand& operand, uint32_t matrix, formats::Cell cell,
                               uint32_t elements) {
  const formats::UnitOrder order{operand.format};
  uint64_t low = 0;
  uint64_t high = 0;
  NC_NO_UNROLL
  for (uint32_t i = 0; i < elements; i += 2, cell.column += 2) {
    const uint64_t codes =
        order.gather(order.place_of(cell).pair, device::load<uint32_t>(operand.word_at(matrix, cell)));
    low |= i < 8 ? codes << i * operand.bits() : 0;
    high |= i < 8 ? 0 : codes << i % 8 * 8;
  }
  const auto half = [](uint64_t bits, int shift) { return static_cast<uint32_t>(bits >> shift); };
  return {{half(low, 0), half(low, 32), half(high, 0), half(high, 32)}};
}

// The raw bits of `count` elements, up to `Elements`; the rest are zero.
template <uint32_t Elements>
NC_DEVICE Vector load_vector(const problem::Operand& operand, uint32_t matrix, formats::Cell cell,
                             uint32_t count) {
  if (count == 0) return {};
  if (operand.prepacked()) return gather_vector(operand, matrix, cell, Elements);
  return load_plain_vector(operand, matrix, cell, (count * operand.bits() + 7) / 8);
}

NC_DEVICE ScaleAndOffset load_scale_and_offset(const problem::Operand& operand, uint32_t matrix,
                                               formats::Cell cell, bool with_scale) {
  const uint64_t index = operand.scale_index(matrix, cell);
  const PendingFloat scale(operand.scale, index, 1, with_scale);
  const PendingFloat offset(operand.offset, index, 0);
  return {scale.get(), offset.get() * operand.offset_sign()};
}

// The sum of the int8 codes that eight neighbouring lanes hold.
NC_DEVICE float sum_of_codes(const Vector& vector) {
  uint32_t sum = 0;
  NC_UNROLL
  for (const uint32_t word : vector.word) sum = device::add_dot(DType::int8, sum, word, 0x01010101);
  NC_UNROLL
  for (uint32_t mask = 1; mask < 8; mask *= 2) sum += device::shuffle_xor(sum, mask);
  return static_cast<float>(static_cast<int32_t>(sum));
}

}  // namespace narrowcast::kernels::general
