// Moves up to eight values or codes, at any address of an element.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/device/reduce.hpp"

namespace narrowcast::kernels {

// The rest are zero.
NC_DEVICE device::Words<4> load_halves(const std::byte* address, uint32_t count) {
  if (count == 8) [[likely]] {
    if (device::is_aligned(address, 16)) return device::load<device::Words<4>>(address);
    const auto word = [address](int byte) { return device::load<uint32_t>(address + byte); };
    if (device::is_aligned(address, 4)) return {{word(0), word(4), word(8), word(12)}};
    const uint32_t first = device::load<uint16_t>(address);
    const uint32_t middle[]{word(2), word(6), word(10)};
    const uint32_t last = device::load<uint16_t>(address + 14);
    return {{first | middle[0] << 16, middle[0] >> 16 | middle[1] << 16, middle[1] >> 16 | middle[2] << 16,
             middle[2] >> 16 | last << 16}};
  }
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

// These two move eight elements as two fours, each at its own alignment. `count` is 0, 4 or 8, and the rest
// read as zero.
NC_DEVICE device::Words<4> load_fours(const std::byte* address, uint32_t count) {
  device::Words<2> low{};
  device::Words<2> high{};
  if (count > 0) low = device::load<device::Words<2>>(address);
  if (count > 4) high = device::load<device::Words<2>>(address + sizeof(low));
  return {{low.word[0], low.word[1], high.word[0], high.word[1]}};
}

template <class Four>
NC_DEVICE void store_fours(std::byte* address, uint32_t count, const Four& low, const Four& high) {
  if (count > 0) device::store(address, low);
  if (count > 4) device::store(address + sizeof(Four), high);
}

// Stores `count` one-byte codes from `column` on, of a row of `columns`. Every lane of the wave must call,
// and neighbours must hold neighbouring runs. Each store of a wave costs the cache all the sectors that it
// touches, so lanes pass bytes along to make whole aligned words, and only those at the ends store pieces.
NC_DEVICE void store_run_of_codes(std::byte* address, uint64_t bits, uint32_t count, uint32_t column,
                                  uint32_t columns) {
  const uint32_t lane = device::lane_index();
  const uint32_t to_previous = lane == 0 ? 0 : lane ^ (lane - 1);
  const uint64_t previous = device::shuffle_xor(static_cast<uint32_t>(bits), to_previous) |
                            uint64_t{device::shuffle_xor(static_cast<uint32_t>(bits >> 32), to_previous)}
                                << 32;
  const auto tail = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(address) % 8);
  if (count < 8 || tail == 0) return device::store_bytes(address, 8, count, bits);

  const bool takes_previous = lane > 0 && column > 0;
  const bool taken = lane + 1 < device::isa().wave_size && column + 16 <= columns;
  if (takes_previous) device::store(address - tail, previous >> (64 - 8 * tail) | bits << (8 * tail));
  const uint32_t own_head = takes_previous ? 0 : 8 - tail;
  const uint32_t own_tail = taken ? 0 : tail;
  // The pieces grow up to a multiple of eight, and shrink after it.
  NC_UNROLL
  for (uint32_t size = 1; size < 8; size *= 2) {
    const uint32_t early = own_head % size;
    const uint32_t late = 8 - own_tail % (2 * size);
    if ((own_head & size) != 0) device::store_bits(address + early, size, bits >> (8 * early));
    if ((own_tail & size) != 0) device::store_bits(address + late, size, bits >> (8 * late));
  }
}

}  // namespace narrowcast::kernels
