// Floats with a sign, a fixed exponent field and subnormals: FP4, FP8, fp16 and bf16.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"

namespace narrowcast::formats {

struct Minifloat {
  int mantissa_bits;
  int bias;
  uint32_t sign;      // the sign bit's mask
  uint32_t largest;   // the code of the largest finite value
  uint32_t nan;       // the code that NaN is written as; 0 if there is none
  uint32_t infinity;  // 0 if there is none

  NC_INLINE static constexpr Minifloat e4m3() { return {3, 7, 0x80, 0x7E, 0x7F, 0}; }
  NC_INLINE static constexpr Minifloat e4m3fnuz() { return {3, 8, 0x80, 0x7F, 0x80, 0}; }
  NC_INLINE static constexpr Minifloat e5m2() { return {2, 15, 0x80, 0x7B, 0x7F, 0x7C}; }
  NC_INLINE static constexpr Minifloat e2m1() { return {1, 1, 0x8, 0x7, 0, 0}; }
  NC_INLINE static constexpr Minifloat fp16() { return {10, 15, 0x8000, 0x7BFF, 0x7E00, 0x7C00}; }
  NC_INLINE static constexpr Minifloat bf16() { return {7, 127, 0x8000, 0x7F7F, 0x7FC0, 0x7F80}; }

  // Rounds to nearest, ties to even. Written with selects alone, so that loops over it vectorise.
  NC_INLINE constexpr uint32_t encode(float value, bool saturate = true) const {
    const uint32_t magnitude = magnitude_bits(value);
    const int dropped = 23 - mantissa_bits;
    const uint32_t rounded = magnitude + (1U << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1);
    const uint32_t normal = (rounded - rebias()) >> dropped;
    // One unit in the last place of `anchor` is the smallest subnormal, so the addition does the rounding.
    const float anchor = power_of_two(1 - bias + dropped);
    const uint32_t subnormal = bits_of(float_of(magnitude) + anchor) - bits_of(anchor);
    const uint32_t unbounded = magnitude < rebias() + (1U << 23) ? subnormal : normal;

    const uint32_t code = smaller(unbounded, saturate ? largest : larger(largest, infinity));
    const bool negative = (bits_of(value) & kSignBit) != 0 && (code != 0 || nan != sign);
    const bool lost = !saturate && infinity == 0 && unbounded > largest;
    return is_nan(value) || lost ? nan : code | (negative ? sign : 0);
  }

  NC_INLINE constexpr float decode(uint32_t code) const {
    const uint32_t magnitude = code & (sign - 1);
    const uint32_t normal = (magnitude << (23 - mantissa_bits)) + rebias();
    const float fraction = static_cast<float>(static_cast<int>(magnitude)) * power_of_two(-mantissa_bits);
    uint32_t bits = magnitude >> mantissa_bits != 0 ? normal : bits_of(fraction * power_of_two(1 - bias));
    if (magnitude > largest) bits = magnitude == infinity ? kInfinityBits : kNanBits;
    if (nan == sign && code == nan) bits = kNanBits;
    return float_of(bits | ((code & sign) != 0 ? kSignBit : 0));
  }

  // What turns this format's exponent field into fp32's.
  NC_INLINE constexpr uint32_t rebias() const { return static_cast<uint32_t>(127 - bias) << 23; }
};

}  // namespace narrowcast::formats
