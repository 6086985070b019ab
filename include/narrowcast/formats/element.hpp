// The element formats: what each holds, and one value to or from its code.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/hif8.hpp"
#include "narrowcast/formats/minifloat.hpp"
#include "narrowcast/scheme.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast::formats {

NC_INLINE constexpr bool is_integer(Format format) {
  return format == Format::int8 || format == Format::int4;
}
NC_INLINE constexpr bool is_packed(Format format) { return format == Format::int4 || format == Format::e2m1; }
NC_INLINE constexpr int code_bits(Format format) { return is_packed(format) ? 4 : 8; }

NC_INLINE constexpr bool is_fp8(Format format) {
  return format == Format::e4m3 || format == Format::e4m3fnuz || format == Format::e5m2;
}

NC_INLINE constexpr uint32_t code_bytes(Format format, uint32_t codes) {
  return is_packed(format) ? (codes + 1) / 2 : codes;
}

NC_INLINE constexpr DType storage_dtype(Format format) {
  switch (format) {
    case Format::e4m3: return DType::e4m3;
    case Format::e4m3fnuz: return DType::e4m3fnuz;
    case Format::e5m2: return DType::e5m2;
    case Format::int8: return DType::int8;
    default: return DType::uint8;
  }
}

// For FP8 and e2m1.
NC_INLINE constexpr Minifloat minifloat(Format format) {
  switch (format) {
    case Format::e4m3: return Minifloat::e4m3();
    case Format::e4m3fnuz: return Minifloat::e4m3fnuz();
    case Format::e5m2: return Minifloat::e5m2();
    default: return Minifloat::e2m1();
  }
}

NC_INLINE constexpr float highest_value(Format format) {
  switch (format) {
    case Format::e4m3: return 448;
    case Format::e4m3fnuz: return 240;
    case Format::e5m2: return 57344;
    case Format::int8: return 127;
    case Format::int4: return 7;
    case Format::e2m1: return 6;
    default: return 32768;
  }
}

NC_INLINE constexpr float lowest_value(Format format) {
  return -highest_value(format) - (is_integer(format) ? 1.0F : 0.0F);
}

// HiFloat8 aims at 15, its largest value with three mantissa bits.
NC_INLINE constexpr float code_max(const Scheme& scheme) {
  return scheme.code_max.value_or(scheme.format == Format::hif8 ? 15.0F : highest_value(scheme.format));
}

// Adding this rounds a small value to an integer, ties to even, and leaves it in the low bits.
inline constexpr float kIntegerAnchor = 0x1.8p23F;

// Saturates, then rounds to nearest. NaN gives the format's NaN code, or 0.
NC_INLINE constexpr uint32_t encode(Format format, float value, bool saturate = true) {
  if (format == Format::hif8) return hif8::encode(value, saturate);
  if (!is_integer(format)) return minifloat(format).encode(value, saturate);
  const float bounded = smaller(larger(value, lowest_value(format)), highest_value(format));
  return is_nan(value) ? 0 : bits_of(bounded + kIntegerAnchor) & ((1U << code_bits(format)) - 1);
}

NC_INLINE constexpr float decode(Format format, uint32_t code) {
  if (format == Format::hif8) return hif8::decode(code);
  if (!is_integer(format)) return minifloat(format).decode(code);
  const int spare = 32 - code_bits(format);
  return static_cast<float>(static_cast<int32_t>(code << spare) >> spare);
}

// The e4m3fnuz code for half an e4m3 code's value.
NC_INLINE constexpr uint32_t fnuz_code(uint32_t e4m3) {
  if ((e4m3 & 0x7F) == 0x7F) return 0x80;
  return e4m3 == 0x80 ? 0 : e4m3;
}

}  // namespace narrowcast::formats
