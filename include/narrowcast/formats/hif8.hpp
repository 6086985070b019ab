// HiFloat8: a prefix trades mantissa bits for exponent bits as the value moves away from 1.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"

namespace narrowcast::formats::hif8 {

inline constexpr uint32_t kNan = 0x80;
inline constexpr uint32_t kLargest = 0x6E;
inline constexpr uint32_t kInfinity = 0x6F;

NC_INLINE constexpr int mantissa_bits(int exponent) {
  const int distance = larger(exponent, -exponent);
  return static_cast<int>(distance < 4) + static_cast<int>(distance < 8) + static_cast<int>(distance < 16);
}

// Ties go away from zero, so nothing below the fourth mantissa bit of `value` matters.
NC_INLINE constexpr uint32_t encode(float value, bool saturate = true) {
  if (is_nan(value)) return kNan;
  const uint32_t magnitude = magnitude_bits(value);
  if (magnitude < bits_of(0x1p-23F)) return 0;
  const uint32_t sign = (bits_of(value) & kSignBit) >> 24;
  if (magnitude >= bits_of(40960.0F)) return sign | (saturate ? kLargest : kInfinity);

  const int dropped = 23 - mantissa_bits(static_cast<int>(magnitude >> 23) - 127);
  const uint32_t rounded = (magnitude + (1U << (dropped - 1))) >> dropped << dropped;
  const int exponent = static_cast<int>(rounded >> 23) - 127;
  if (exponent < -15) return sign | static_cast<uint32_t>(larger(exponent + 23, 1));

  const int width = mantissa_bits(exponent);
  const uint32_t head = sign | ((rounded & 0x7FFFFF) >> (23 - width));
  const auto distance = static_cast<uint32_t>(larger(exponent, -exponent));
  const uint32_t below_one = exponent < 0 ? 1 : 0;
  if (distance == 0) return head | 0x08;
  if (distance == 1) return head | 0x10 | below_one << 3;
  // The prefix is 01, 10 or 11, and implies the distance's leading bit.
  const auto prefix = static_cast<uint32_t>(4 - width);
  return head | prefix << 5 | below_one << 4 | (distance - (1U << prefix)) << width;
}

NC_INLINE constexpr float decode(uint32_t code) {
  if (code == kNan) return float_of(kNanBits);
  const uint32_t sign = (code & 0x80) << 24;
  const uint32_t body = code & 0x7F;
  if (body == kInfinity) return float_of(sign | kInfinityBits);
  if (body == 0) return 0.0F;
  if (body < 0x08) return float_of(sign | bits_of(power_of_two(static_cast<int>(body) - 23)));

  const int prefix = static_cast<int>(body >> 5);
  const int width = smaller(3, 4 - prefix);
  int exponent = 0;
  if (prefix != 0) {
    const int distance = (1 << prefix) + static_cast<int>((body & 0x0F) >> width);
    exponent = (body & 0x10) != 0 ? -distance : distance;
  } else if (body >= 0x10) {
    exponent = (body & 0x08) != 0 ? -1 : 1;
  }
  return float_of(sign | bits_of(power_of_two(exponent)) | (body & ((1U << width) - 1)) << (23 - width));
}

}  // namespace narrowcast::formats::hif8
