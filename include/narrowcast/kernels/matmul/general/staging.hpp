// Reads any operand, at any alignment, into the 16-byte vectors that the general kernel multiplies.
#pragma once

#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/device/matrix.hpp"
#include "narrowcast/device/memory.hpp"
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
  const std::byte* address = operand.at(matrix, cell);
  const uint32_t bytes = (count * operand.bits() + 7) / 8;
  if (!operand.transposed() && count == Elements && device::is_aligned(address, bytes)) {
    if (bytes == 16) return device::load<Vector>(address);
    const uint64_t bits = device::load_bits(address, bytes);
    return {{static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32), 0, 0}};
  }
  Vector vector{};
  if (!operand.transposed() && bytes % 4 == 0 && device::is_aligned(address, 4)) {
    NC_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      if (4 * i < bytes) vector.word[i] = device::load<uint32_t>(address + 4 * i);
    }
    return vector;
  }
  const int64_t stride = operand.transposed() ? operand.column_bytes : 1;
  NC_UNROLL
  for (uint32_t i = 0; i < 16; ++i) {
    if (i < bytes) vector.word[i / 4] |= uint32_t{device::load<uint8_t>(address + i * stride)} << (i % 4 * 8);
  }
  return vector;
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
