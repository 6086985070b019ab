// The float types that inputs, outputs and scales are stored in.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/minifloat.hpp"
#include "narrowcast/scheme.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast::formats {

NC_INLINE constexpr bool holds_floats(DType dtype) {
  return dtype == DType::fp32 || dtype == DType::fp16 || dtype == DType::bf16;
}

NC_INLINE constexpr DType scale_dtype(ScaleFormat format) {
  switch (format) {
    case ScaleFormat::fp32: return DType::fp32;
    case ScaleFormat::bf16: return DType::bf16;
    case ScaleFormat::fp16: return DType::fp16;
    case ScaleFormat::e4m3: return DType::e4m3;
    case ScaleFormat::e8m0: break;
  }
  return DType::e8m0;
}

// For the types that values and scales are stored in.
NC_INLINE constexpr float largest_finite(DType dtype) {
  switch (dtype) {
    case DType::fp32: return 0x1.FFFFFEp127F;
    case DType::bf16: return 0x1.FEp127F;
    case DType::fp16: return 65504;
    case DType::e4m3: return 448;
    case DType::e4m3fnuz:
    case DType::e5m2:
    case DType::e8m0:
    case DType::none:
    case DType::int8:
    case DType::uint8:
    case DType::int32: break;
  }
  return 0x1p127F;
}

NC_INLINE constexpr float default_min_scale(ScaleFormat format) {
  switch (format) {
    case ScaleFormat::fp16: return 0x1p-24F;
    case ScaleFormat::e4m3: return 0x1p-9F;
    case ScaleFormat::e8m0: return power_of_two(-127);
    case ScaleFormat::fp32:
    case ScaleFormat::bf16: break;
  }
  return 0x1p-126F;
}

NC_INLINE constexpr float min_scale(const Scheme& scheme) {
  return scheme.min_scale.value_or(default_min_scale(scheme.scale_format));
}

// For the float types and int32. One-byte integers are codes, which `decode` takes.
NC_INLINE constexpr float to_float(DType dtype, uint32_t bits) {
  switch (dtype) {
    case DType::bf16: return float_of(bits << 16);
    case DType::fp16: return Minifloat::fp16().decode(bits);
    case DType::e4m3: return Minifloat::e4m3().decode(bits);
    case DType::e4m3fnuz: return Minifloat::e4m3fnuz().decode(bits);
    case DType::e5m2: return Minifloat::e5m2().decode(bits);
    case DType::e8m0: return bits == 0xFF ? float_of(kNanBits) : power_of_two(static_cast<int>(bits) - 127);
    case DType::int32: return static_cast<float>(static_cast<int32_t>(bits));
    case DType::fp32:
    case DType::none:
    case DType::int8:
    case DType::uint8: break;
  }
  return float_of(bits);
}

// Rounds to nearest. Overflow gives infinity, or NaN without one; every NaN gives the same bits.
// For the types that values and scales are stored in; e8m0 takes powers of two only.
NC_INLINE constexpr uint32_t from_float(DType dtype, float value) {
  switch (dtype) {
    case DType::bf16: return Minifloat::bf16().encode(value, false);
    case DType::fp16: return Minifloat::fp16().encode(value, false);
    case DType::e4m3: return Minifloat::e4m3().encode(value, false);
    case DType::e8m0: return magnitude_bits(value) >> 23;
    case DType::fp32:
    case DType::none:
    case DType::e4m3fnuz:
    case DType::e5m2:
    case DType::int8:
    case DType::uint8:
    case DType::int32: break;
  }
  return is_nan(value) ? kNanBits : bits_of(value);
}

// code * (scale * global_scale), which stays within `dtype` unless a factor is not finite.
NC_INLINE constexpr float dequantized(float code, float scale, float global_scale, DType dtype) {
  // The scales' product may overflow, and zero times that must not be NaN.
  const float product = code * (scale * global_scale);
  const float value = is_nan(product) ? code * scale * global_scale : product;
  const bool finite = larger(magnitude_bits(code),
                             larger(magnitude_bits(scale), magnitude_bits(global_scale))) < kInfinityBits;
  return finite ? smaller(larger(value, -largest_finite(dtype)), largest_finite(dtype)) : value;
}

// Twice a scale. One that no longer fits becomes NaN, as a block that cannot be represented does.
NC_INLINE constexpr uint32_t doubled_scale(DType dtype, uint32_t bits) {
  const float twice = 2 * to_float(dtype, bits);
  const bool fits = magnitude_bits(twice) <= bits_of(largest_finite(dtype));
  return from_float(dtype, fits ? twice : float_of(kNanBits));
}

}  // namespace narrowcast::formats
