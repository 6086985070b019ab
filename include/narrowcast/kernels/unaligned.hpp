// Moves up to eight values or codes, at any address of an element.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"

namespace narrowcast::kernels {

// The rest are zero.
NC_DEVICE device::Words<4> load_halves(const std::byte* address, uint32_t count) {
  if (count == 8 && device::is_aligned(address, 16)) return device::load<device::Words<4>>(address);
  uint32_t halves[8]{};
  NC_UNROLL
  for (uint32_t i = 0; i < 8; ++i) {
    if (i < count) halves[i] = device::load<uint16_t>(address + size_t{2} * i);
  }
  return {{halves[0] | halves[1] << 16, halves[2] | halves[3] << 16, halves[4] | halves[5] << 16,
           halves[6] | halves[7] << 16}};
}

template <int N>
NC_DEVICE void store_words(std::byte* address, uint32_t count, const device::Words<N>& words) {
  constexpr uint32_t kSize = N / 2;
  if (count == 8 && device::is_aligned(address, 16)) return device::store(address, words);
  NC_UNROLL
  for (uint32_t i = 0; i < 8; ++i) {
    if (i < count)
      device::store_bits(address + kSize * i, kSize, words.word[i * kSize / 4] >> (i * kSize % 4 * 8));
  }
}

// In at most four stores, since each one costs the cache as much as a whole sector's.
NC_DEVICE void store_eight_bytes(std::byte* address, uint64_t bits) {
  const auto head = static_cast<uint32_t>(-reinterpret_cast<uintptr_t>(address) % 8);
  if (head == 0) return device::store(address, bits);
  // The pieces grow up to a multiple of eight, and shrink after it.
  const uint32_t tail = 8 - head;
  NC_UNROLL
  for (uint32_t size = 1; size < 8; size *= 2) {
    const uint32_t at = (head & size) != 0 ? head % size : 8 - tail % (2 * size);
    if (((head | tail) & size) != 0) device::store_bits(address + at, size, bits >> (8 * at));
    if ((head & tail & size) != 0) device::store_bits(address + 8 - size, size, bits >> (64 - 8 * size));
  }
}

}  // namespace narrowcast::kernels
