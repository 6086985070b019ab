// Up to 16 bytes along a row of an operand that is not prepacked. It may have any alignment, or be
// transposed.
#pragma once

#include <cstdint>

#include "narrowcast/device/memory.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::kernels {

// The bytes past the count are zero.
NC_DEVICE device::Words<4> load_plain_vector(const problem::Operand& operand, uint32_t matrix,
                                             formats::Cell cell, uint32_t bytes) {
  const std::byte* address = operand.at(matrix, cell);
  if (!operand.transposed() && bytes == 16 && device::is_aligned(address, 16))
    return device::load<device::Words<4>>(address);
  device::Words<4> vector{};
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

NC_DEVICE void store_plain_vector(const problem::Operand& operand, uint32_t matrix, formats::Cell cell,
                                  uint32_t bytes, const device::Words<4>& vector) {
  std::byte* address = operand.at(matrix, cell);
  if (!operand.transposed() && bytes == 16 && device::is_aligned(address, 16))
    return device::store(address, vector);
  const int64_t stride = operand.transposed() ? operand.column_bytes : 1;
  NC_UNROLL
  for (uint32_t i = 0; i < 16; ++i) {
    if (i < bytes)
      device::store(address + i * stride, static_cast<uint8_t>(vector.word[i / 4] >> (i % 4 * 8)));
  }
}

}  // namespace narrowcast::kernels
