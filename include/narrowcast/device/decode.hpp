// Codes and stored floats to fp32, by the target's own instructions where it has them.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/encode.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::device {

struct Hif8Values {
  uint16_t bf16[256];  // which holds every value exactly
};

constexpr Hif8Values make_hif8_values() {
  Hif8Values table{};
  for (uint32_t code = 0; code < 256; ++code) {
    table.bf16[code] = static_cast<uint16_t>(formats::bits_of(formats::hif8::decode(code)) >> 16);
  }
  return table;
}

NC_TABLE Hif8Values kHif8Values = make_hif8_values();

// The two codes in the low bits of `codes`; higher bits are ignored.
template <Format F>
NC_DEVICE FloatPair decode_pair(uint32_t codes) {
#ifdef NC_HAS_PTX
  if (F == Format::e4m3 && isa().ptx_fp8)
    return widen_fp16(ptx::cvt_f16x2_e4m3x2(static_cast<uint16_t>(codes)));
  if (F == Format::e2m1 && isa().ptx_fp4) return widen_fp16(ptx::cvt_f16x2_e2m1x2(codes));
#endif
#ifdef NC_HAS_AMDGCN
  if (is_amd_fp8(F)) return amdgcn::cvt_pk_f32_fp8<0>(codes);
  if (F == Format::e2m1 && isa().amd_fp4) return amdgcn::cvt_pk_f32_fp4<0>(codes);
#endif
  const uint32_t low = codes & ((1U << formats::code_bits(F)) - 1);
  const uint32_t high = (codes >> formats::code_bits(F)) & ((1U << formats::code_bits(F)) - 1);
  if constexpr (F == Format::e5m2) {
    return widen_fp16(low << 8 | high << 24);
  } else if constexpr (F == Format::e2m1) {
    // Put at the bottom of fp32's exponent, a code means its value times 2^-126, the subnormal one included.
    const auto widen = [](uint32_t top) {
      return formats::float_of(static_cast<uint32_t>(static_cast<int32_t>(top) >> 6) & 0x81C00000U) *
             0x1p126F;
    };
    return {widen(codes << 28), widen(codes << 24)};
  } else if constexpr (F == Format::hif8) {
    return {formats::to_float(DType::bf16, kHif8Values.bf16[low]),
            formats::to_float(DType::bf16, kHif8Values.bf16[high])};
  } else {
    return {formats::decode(F, low), formats::decode(F, high)};
  }
}

template <Format F, int N>
NC_DEVICE void decode(uint64_t codes, float (&values)[N]) {
  NC_UNROLL
  for (int i = 0; i < N; i += 2) {
    const FloatPair pair = decode_pair<F>(static_cast<uint32_t>(codes >> (i * formats::code_bits(F))));
    values[i] = pair.low;
    values[i + 1] = pair.high;
  }
}

// The first value's code is in the lowest bits. This tries each format in the table, from `Index` on.
template <int Index = 0, int N>
NC_DEVICE void decode(Format format, uint64_t codes, float (&values)[N]) {
  constexpr auto kFormat = static_cast<Format>(Index);
  if constexpr (Index + 1 < formats::kFormatCount) {
    if (format != kFormat) return decode<Index + 1>(format, codes, values);
  }
  decode<kFormat>(codes, values);
}

// Two fp16 or bf16 values.
NC_DEVICE FloatPair widen_pair(DType dtype, uint32_t pair) {
  if (dtype == DType::fp16) return widen_fp16(pair);
  return {formats::float_of(pair << 16), formats::float_of(pair & 0xFFFF0000U)};
}

// As formats::to_float, but for which NaN it gives.
NC_DEVICE float to_float(DType dtype, uint32_t bits) {
  if (dtype == DType::fp16) return widen_fp16(bits).low;
  if (dtype == DType::e4m3) return decode_pair<Format::e4m3>(bits).low;
  return formats::to_float(dtype, bits);
}

}  // namespace narrowcast::device
