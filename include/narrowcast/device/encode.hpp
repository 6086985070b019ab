// Several floats to their codes at once, by the target's own instructions where it has them.
// All saturate and round to nearest. No value may be NaN: the instructions disagree about its code.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/formats/element.hpp"

namespace narrowcast::device {

// Whether AMD's "fp8" instructions mean this format here.
NC_DEVICE bool is_amd_fp8(Format format) {
  return (format == Format::e4m3 && isa().amd_ocp) || (format == Format::e4m3fnuz && isa().amd_fnuz);
}

// The code of every fp32 value by its top 13 bits, which are all that matter. Real data touch a few lines.
struct Hif8Codes {
  static constexpr int kShift = 19;
  uint8_t code[1 << (32 - kShift)];
};

constexpr Hif8Codes make_hif8_codes() {
  Hif8Codes table{};
  constexpr uint32_t kHalf = sizeof(table.code) / 2;
  for (uint32_t i = 0; i < kHalf; ++i) {
    table.code[i] = static_cast<uint8_t>(formats::hif8::encode(formats::float_of(i << Hif8Codes::kShift)));
    table.code[kHalf + i] = table.code[i] == 0 ? 0 : table.code[i] | 0x80;
  }
  return table;
}

NC_TABLE Hif8Codes kHif8Codes = make_hif8_codes();

template <Format F>
NC_DEVICE uint32_t encode_in_software(float value) {
  if constexpr (F == Format::hif8) {
    return kHif8Codes.code[formats::bits_of(value) >> Hif8Codes::kShift];
  } else if constexpr (F == Format::int8) {
    return formats::bits_of(clamp(value, -128, 127) + formats::kIntegerAnchor) & 0xFF;
  } else {
    return formats::encode(F, value);
  }
}

// Four values to the bytes of a word.
template <Format F>
NC_DEVICE uint32_t encode_bytes(float a, float b, float c, float d) {
#ifdef NC_HAS_PTX
  if (F == Format::e4m3 && isa().ptx_fp8)
    return ptx::join(ptx::cvt_e4m3x2_f32(d, c), ptx::cvt_e4m3x2_f32(b, a));
  if (F == Format::e5m2 && isa().ptx_fp8)
    return ptx::join(ptx::cvt_e5m2x2_f32(d, c), ptx::cvt_e5m2x2_f32(b, a));
  if (F == Format::int8 && isa().ptx) return ptx::cvt_pack_s8_f32(b, a, ptx::cvt_pack_s8_f32(d, c, 0));
#endif
#ifdef NC_HAS_AMDGCN
  // AMD's conversions do not saturate.
  const auto fit = [](float value) {
    return clamp(value, formats::lowest_value(F), formats::highest_value(F));
  };
  if (is_amd_fp8(F)) {
    return amdgcn::cvt_pk_fp8_f32<1>(fit(c), fit(d), amdgcn::cvt_pk_fp8_f32<0>(fit(a), fit(b), 0));
  }
  if (F == Format::e5m2 && isa().amd_ocp) {
    return amdgcn::cvt_pk_bf8_f32<1>(fit(c), fit(d), amdgcn::cvt_pk_bf8_f32<0>(fit(a), fit(b), 0));
  }
#endif
  return encode_in_software<F>(a) | encode_in_software<F>(b) << 8 | encode_in_software<F>(c) << 16 |
         encode_in_software<F>(d) << 24;
}

NC_DEVICE uint32_t encode_e2m1(const float (&values)[8]) {
  uint32_t word = 0;
#ifdef NC_HAS_PTX
  if (isa().ptx_fp4) {
    NC_UNROLL
    for (int i = 0; i < 8; i += 2) word |= ptx::cvt_e2m1x2_f32(values[i + 1], values[i]) << (4 * i);
    return word;
  }
#endif
#ifdef NC_HAS_AMDGCN
  if (isa().amd_fp4) {
    const auto fit = [&](int i) { return clamp(values[i], -6, 6); };
    word = amdgcn::cvt_pk_fp4_f32<0>(fit(0), fit(1), word);
    word = amdgcn::cvt_pk_fp4_f32<1>(fit(2), fit(3), word);
    word = amdgcn::cvt_pk_fp4_f32<2>(fit(4), fit(5), word);
    return amdgcn::cvt_pk_fp4_f32<3>(fit(6), fit(7), word);
  }
#endif
  // As a function of the magnitude m, the code is min(2m, m + 2, m/2 + 4, 7), rounded to even. Each line is
  // rounded by adding 2^23, whose bits are a constant that is taken off once at the end.
  constexpr float kAnchor = 0x1p23F;
  uint32_t signs = 0;
  NC_UNROLL
  for (int i = 7; i >= 0; --i) {
    const float m = fabsf(values[i]);
    const uint32_t fine =
        formats::smaller(formats::bits_of(fmaf(m, 2, kAnchor)), formats::bits_of(m + (kAnchor + 2)));
    const uint32_t coarse =
        formats::smaller(formats::bits_of(fmaf(m, 0.5F, kAnchor + 4)), formats::bits_of(kAnchor + 7));
    word = word * 16 + formats::smaller(fine, coarse);
    signs = signs << 4 | formats::bits_of(values[i]) >> 28;
  }
  return (word - formats::bits_of(kAnchor) * 0x11111111U) | (signs & 0x88888888U);
}

NC_DEVICE uint32_t encode_int4(const float (&values)[8]) {
  // With 8 added no code is negative, so the nibbles can be summed; flipping their top bits takes it off.
  uint32_t word = 0;
  NC_UNROLL
  for (int i = 7; i >= 0; --i) {
    word = word * 16 + formats::bits_of(clamp(values[i], -8, 7) + (formats::kIntegerAnchor + 8));
  }
  return (word - formats::bits_of(formats::kIntegerAnchor) * 0x11111111U) ^ 0x88888888U;
}

template <Format F>
NC_DEVICE uint64_t encode(const float (&v)[8]) {
  if constexpr (F == Format::int4) {
    return encode_int4(v);
  } else if constexpr (F == Format::e2m1) {
    return encode_e2m1(v);
  } else {
    static_assert(!formats::is_packed(F), "a four-bit format needs an encoder of its own");
    return encode_bytes<F>(v[0], v[1], v[2], v[3]) | uint64_t{encode_bytes<F>(v[4], v[5], v[6], v[7])} << 32;
  }
}

// The first value's code is in the lowest bits. This tries each format in the table, from `Index` on.
template <int Index = 0>
NC_DEVICE uint64_t encode(Format format, const float (&values)[8]) {
  constexpr auto kFormat = static_cast<Format>(Index);
  if constexpr (Index + 1 < formats::kFormatCount) {
    if (format != kFormat) return encode<Index + 1>(format, values);
  }
  return encode<kFormat>(values);
}

}  // namespace narrowcast::device
