// What follows from the table of formats: their traits, and one value to or from its code.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/hif8.hpp"
#include "narrowcast/formats/table.hpp"
#include "narrowcast/scheme.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast::formats {

inline constexpr uint32_t kIntegerFormats =
    formats_where([](const FormatFacts& facts) { return facts.encoding == Encoding::integer; });
inline constexpr uint32_t kMinifloatFormats =
    formats_where([](const FormatFacts& facts) { return facts.encoding == Encoding::minifloat; });
inline constexpr uint32_t kPackedFormats =
    formats_where([](const FormatFacts& facts) { return facts.bits == 4; });
inline constexpr uint32_t kFp8Formats = formats_where([](const FormatFacts& facts) {
  return facts.encoding == Encoding::minifloat && facts.storage != DType::uint8;
});

NC_INLINE constexpr bool is_integer(Format format) { return is_among(kIntegerFormats, format); }

// As the table has it, but with no branch for each row.
NC_INLINE constexpr Encoding encoding_of(Format format) {
  if (is_integer(format)) return Encoding::integer;
  return is_among(kMinifloatFormats, format) ? Encoding::minifloat : Encoding::hif8;
}

static_assert(formats_where([](const FormatFacts& facts) { return facts.encoding != Encoding::hif8; }) ==
                  (kIntegerFormats | kMinifloatFormats),
              "encoding_of lacks an encoding");

// Whether two codes share a byte.
NC_INLINE constexpr bool is_packed(Format format) { return is_among(kPackedFormats, format); }

// Whether it is a one-byte float with a tensor type of its own.
NC_INLINE constexpr bool is_fp8(Format format) { return is_among(kFp8Formats, format); }

NC_INLINE constexpr int code_bits(Format format) { return is_packed(format) ? 4 : 8; }

NC_INLINE constexpr uint32_t code_bytes(Format format, uint32_t codes) {
  return is_packed(format) ? (codes + 1) / 2 : codes;
}

NC_INLINE constexpr DType storage_dtype(Format format) { return facts_of(format).storage; }

// The format whose codes a tensor of this type holds. A type that names none gives int8.
NC_INLINE constexpr Format format_of(DType dtype) {
  for (int index = 0; index < kFormatCount; ++index) {
    const auto format = static_cast<Format>(index);
    if (is_fp8(format) && storage_dtype(format) == dtype) return format;
  }
  return Format::int8;
}

// Whether the type is FP8 or int8.
NC_INLINE constexpr bool holds_codes(DType dtype) { return storage_dtype(format_of(dtype)) == dtype; }

NC_INLINE constexpr float highest_value(Format format) { return facts_of(format).highest; }

NC_INLINE constexpr float lowest_value(Format format) {
  return -highest_value(format) - (is_integer(format) ? 1.0F : 0.0F);
}

NC_INLINE constexpr float code_max(const Scheme& scheme) {
  const FormatFacts facts = facts_of(scheme.format);
  return scheme.code_max.value_or(facts.code_max > 0 ? facts.code_max : facts.highest);
}

// Adding this rounds a small value to an integer, ties to even, and leaves it in the low bits.
inline constexpr float kIntegerAnchor = 0x1.8p23F;

// Saturates, then rounds to nearest. NaN gives the format's NaN code, or 0.
NC_INLINE constexpr uint32_t encode(Format format, float value, bool saturate = true) {
  switch (encoding_of(format)) {
    case Encoding::minifloat: return facts_of(format).minifloat.encode(value, saturate);
    case Encoding::hif8: return hif8::encode(value, saturate);
    case Encoding::integer: break;
  }
  const float bounded = smaller(larger(value, lowest_value(format)), highest_value(format));
  return is_nan(value) ? 0 : bits_of(bounded + kIntegerAnchor) & ((1U << code_bits(format)) - 1);
}

NC_INLINE constexpr float decode(Format format, uint32_t code) {
  switch (encoding_of(format)) {
    case Encoding::minifloat: return facts_of(format).minifloat.decode(code);
    case Encoding::hif8: return hif8::decode(code);
    case Encoding::integer: break;
  }
  const int spare = 32 - code_bits(format);
  return static_cast<float>(static_cast<int32_t>(code << spare) >> spare);
}

NC_INLINE constexpr bool has_nan(Format format) {
  return is_nan(decode(format, encode(format, float_of(kNanBits))));
}

// The e4m3fnuz code for half an e4m3 code's value.
NC_INLINE constexpr uint32_t fnuz_code(uint32_t e4m3) {
  if ((e4m3 & 0x7F) == 0x7F) return 0x80;
  return e4m3 == 0x80 ? 0 : e4m3;
}

}  // namespace narrowcast::formats
