// Prepacked 4-bit codes to e4m3, exactly, as wgmma takes its rows from registers.
//
// A thread needs four neighbouring columns of every 16. Panels hold pairs, so it takes them from the words of
// two threads of a 16-bit MMA. Each decoder starts from those four columns' bytes, whose low nibbles are for
// the first 16 columns of a group of 32, and whose high nibbles are for the others.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/kernels/matmul/weights/group_scales.hpp"
#include "narrowcast/problem/folding.hpp"

namespace narrowcast::kernels::sm90 {

// Each digit of `selector` picks one of the eight bytes. With 8 added, it spreads that byte's sign.
NC_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// A thread's codes of one unit.
class UnitCodes {
 public:
  // What a lane keeps. Lanes that would meet in a bank read their two parts in opposite orders.
  struct Place {
    uint32_t first;
    uint32_t selector;

    NC_DEVICE Place(uint32_t warp, uint32_t lane)
        : first(warp % 4 * 512 + lane / 4 * 64 + lane % 2 * 32 + lane / 8 % 2 * 16 + lane / 2 % 2 * 8),
          selector(lane / 8 % 2 == 0 ? 0x6420 : 0x2064) {}
  };

  UnitCodes() = default;
  NC_DEVICE UnitCodes(const std::byte* unit, const Place& place)
      : parts_{device::load_shared<device::Words<2>>(unit + place.first),
               device::load_shared<device::Words<2>>(unit + (place.first ^ 16))} {}

  NC_DEVICE uint32_t bytes(int group, int row, const Place& place) const {
    return permute_bytes(parts_[0].word[group], parts_[1].word[group], place.selector + 0x1111 * row);
  }

 private:
  device::Words<2> parts_[2];
};

// The bytes 0 to 15 are those integers times 2^-9 in e4m3, so only a negative code must change.
NC_DEVICE device::Words<2> int4_as_e4m3(uint32_t bytes) {
  const auto four = [](uint32_t low_nibbles, uint32_t high_nibbles) {
    const uint32_t negative = permute_bytes(high_nibbles, 0, 0xBA98);
    // The product is minus 0x6F in each negative byte, which makes its flipped code 0x90 less the code.
    return device::mask_and_flip(low_nibbles, 0x0F0F0F0F, negative) + negative * 0x6F6F6F6F;
  };
  return {{four(bytes, bytes << 4), four(bytes >> 4, bytes)}};
}

inline constexpr float kInt4Unit = 0x1p9F;

// The e4m3 bytes of 2, 3, 4 and 6 times 2^kFoldUp, and what each doubling adds to them.
inline constexpr uint32_t kLargeFp4 = 0x7C787470;
inline constexpr uint32_t kDoubling = 0x08080808;

// `large` is kLargeFp4, less up to kFoldRange doublings.
NC_DEVICE device::Words<2> e2m1_as_e4m3(uint32_t bytes, uint32_t large) {
  const uint32_t small = large * 0x100 - 0x0C0C1000;  // those of 0, 0.5, 1 and 1.5
  const uint32_t magnitudes = bytes & 0x77777777;
  const uint32_t first = permute_bytes(small, large, magnitudes);
  const uint32_t last = permute_bytes(small, large, magnitudes >> 16);
  return {{device::mask_and_flip(bytes << 4, 0x80808080, permute_bytes(first, last, 0x6420)),
           device::mask_and_flip(bytes, 0x80808080, permute_bytes(first, last, 0x7531))}};
}

// What the sums of those bytes must be multiplied by, for a scale of this exponent.
NC_DEVICE float e2m1_unit(uint32_t exponent) {
  return formats::to_float(DType::e8m0, exponent) * (1.0F / (1 << problem::kFoldUp));
}

}  // namespace narrowcast::kernels::sm90
