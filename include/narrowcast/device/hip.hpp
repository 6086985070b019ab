#pragma once

#include <cstdint>

#include "narrowcast/device/hardware.hpp"
#include "narrowcast/device/isa.hpp"
#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/minifloat.hpp"
#include "narrowcast/tensor.hpp"

#define NC_HAS_AMDGCN 1

// Targets are named one by one: the same builtin means different formats on different chips, so an unknown
// chip must take the software path.
#if defined(__gfx942__)
#define NC_AMD_FNUZ 1
#else
#define NC_AMD_FNUZ 0
#endif
#if defined(__gfx950__) || defined(__gfx1200__) || defined(__gfx1201__)
#define NC_AMD_OCP 1
#else
#define NC_AMD_OCP 0
#endif
#if defined(__gfx950__)
#define NC_AMD_FP4 1
#else
#define NC_AMD_FP4 0
#endif

#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define NC_AMD_MFMA 1
#else
#define NC_AMD_MFMA 0
#endif

#if defined(__gfx1200__) || defined(__gfx1201__)
#define NC_AMD_WMMA 12
#elif defined(__GFX11__)
#define NC_AMD_WMMA 11
#else
#define NC_AMD_WMMA 0
#endif

// warpSize is not a constant in ROCm 7.
#if defined(__GFX9__)
#define NC_AMD_WAVE 64
#else
#define NC_AMD_WAVE 32
#endif

namespace narrowcast::device {

inline constexpr MatrixUnit kMatrixUnits[]{NC_AMD_MFMA != 0    ? MatrixUnit::mfma
                                           : NC_AMD_WMMA == 11 ? MatrixUnit::wmma11
                                           : NC_AMD_WMMA == 12 ? MatrixUnit::wmma12
                                                               : MatrixUnit::none};

NC_DEVICE constexpr Isa isa() {
  return {.wave_size = NC_AMD_WAVE,
          .amd_fnuz = NC_AMD_FNUZ != 0,
          .amd_ocp = NC_AMD_OCP != 0,
          .amd_fp4 = NC_AMD_FP4 != 0,
          .matrix_unit = kMatrixUnits[0]};
}

NC_DEVICE uint32_t shuffle_xor(uint32_t value, uint32_t lane_mask) {
  return __shfl_xor(value, static_cast<int>(lane_mask), NC_AMD_WAVE);
}

NC_DEVICE uint32_t shuffle(uint32_t value, uint32_t lane) {
  return __shfl(value, static_cast<int>(lane), NC_AMD_WAVE);
}

NC_DEVICE uint64_t ballot(bool vote) { return __ballot(vote); }

NC_DEVICE uint32_t wave_max(uint32_t value) {
  NC_UNROLL
  for (uint32_t mask = 1; mask < NC_AMD_WAVE; mask *= 2)
    value = formats::larger(value, shuffle_xor(value, mask));
  return value;
}

// HIP has no dependent launch: a kernel starts when its predecessor is complete.
NC_DEVICE void wait_for_inputs(Next /*next*/ = Next::at_once) {}

template <class T>
NC_DEVICE void compute_now(T& /*value*/) {}
NC_DEVICE uint32_t opaque(uint32_t value) { return value; }
NC_DEVICE void keep_load_order() { __builtin_amdgcn_sched_barrier(0); }

// Correctly rounded unless the build asks for fast math, which ours never does.
NC_DEVICE float divide(float a, float b) { return a / b; }
NC_DEVICE float reciprocal(float value) { return 1.0F / value; }
NC_DEVICE float max_or_nan(float value, float least) { return value < least ? least : value; }
NC_DEVICE float rough_exp2(float value) { return __builtin_amdgcn_exp2f(value); }
NC_DEVICE float rough_rsqrt(float value) { return __builtin_amdgcn_rsqf(value); }
NC_DEVICE float rough_reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }
NC_DEVICE float clamp(float value, float low, float high) {
  return __builtin_amdgcn_fmed3f(value, low, high);
}

template <class T>
using Vector2 = T __attribute__((ext_vector_type(2)));

// Puts a value in a vector register, and hides where it came from.
template <class T>
NC_DEVICE T in_vgpr(T value) {
  asm("" : "+v"(value));
  return value;
}

template <DType>
NC_DEVICE uint32_t max_magnitudes(uint32_t a, uint32_t b) {
  const auto halves = [](uint32_t word) { return __builtin_bit_cast(Vector2<uint16_t>, word & 0x7FFF7FFFU); };
  return __builtin_bit_cast(uint32_t, __builtin_elementwise_max(halves(a), halves(b)));
}

NC_DEVICE FloatPair widen_fp16(uint32_t pair) {
  const auto halves = __builtin_bit_cast(Vector2<_Float16>, pair);
  return {static_cast<float>(halves[0]), static_cast<float>(halves[1])};
}

template <DType T>
NC_DEVICE uint32_t pack_halves(float low, float high) {
  if constexpr (T == DType::bf16) {
    constexpr formats::Minifloat kBf16 = formats::Minifloat::bf16();
    return kBf16.encode(low, false) | kBf16.encode(high, false) << 16;
  } else {
    // Keeps a preceding multiplication from fusing with the conversion, which could skip a rounding.
    return __builtin_bit_cast(uint32_t, Vector2<_Float16>{static_cast<_Float16>(in_vgpr(low)),
                                                          static_cast<_Float16>(in_vgpr(high))});
  }
}

// `Part` picks the half or byte of the word that is written or read. Call only what isa() promises.
namespace amdgcn {

#if NC_AMD_FNUZ || NC_AMD_OCP
#define NC_FP8_BUILTIN(call, otherwise) call
#else
#define NC_FP8_BUILTIN(call, otherwise) (__builtin_trap(), otherwise)
#endif
#if NC_AMD_FP4
#define NC_FP4_BUILTIN(call, otherwise) call
#else
#define NC_FP4_BUILTIN(call, otherwise) (__builtin_trap(), otherwise)
#endif

// Two rules of the CDNA manuals that the compiler does not enforce: these instructions take only vector
// registers, and two that write parts of one register need another instruction between them.
NC_DEVICE uint32_t then_nop(uint32_t word) {
#if defined(__GFX9__)
  asm("s_nop 0" : "+v"(word));
#endif
  return word;
}

template <int Part>
NC_DEVICE uint32_t cvt_pk_fp8_f32([[maybe_unused]] float low, [[maybe_unused]] float high, uint32_t word) {
  return then_nop(NC_FP8_BUILTIN(
      __builtin_amdgcn_cvt_pk_fp8_f32(in_vgpr(low), in_vgpr(high), static_cast<int>(word), Part == 1), word));
}

template <int Part>
NC_DEVICE uint32_t cvt_pk_bf8_f32([[maybe_unused]] float low, [[maybe_unused]] float high, uint32_t word) {
  return then_nop(NC_FP8_BUILTIN(
      __builtin_amdgcn_cvt_pk_bf8_f32(in_vgpr(low), in_vgpr(high), static_cast<int>(word), Part == 1), word));
}

template <int Part>
NC_DEVICE FloatPair cvt_pk_f32_fp8([[maybe_unused]] uint32_t word) {
  const Vector2<float> pair = NC_FP8_BUILTIN(
      __builtin_amdgcn_cvt_pk_f32_fp8(static_cast<int>(in_vgpr(word)), Part == 1), Vector2<float>{});
  return {pair[0], pair[1]};
}

// The FP4 instructions also scale. Here the scale is always 1.
template <int Part>
NC_DEVICE uint32_t cvt_pk_fp4_f32([[maybe_unused]] float low, [[maybe_unused]] float high, uint32_t word) {
  return then_nop(NC_FP4_BUILTIN(
      __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(word, in_vgpr(low), in_vgpr(high), 1.0F, Part), word));
}

template <int Part>
NC_DEVICE FloatPair cvt_pk_f32_fp4([[maybe_unused]] uint32_t word) {
  const Vector2<float> pair =
      NC_FP4_BUILTIN(__builtin_amdgcn_cvt_scalef32_pk_f32_fp4(in_vgpr(word), 1.0F, Part), Vector2<float>{});
  return {pair[0], pair[1]};
}

#undef NC_FP8_BUILTIN
#undef NC_FP4_BUILTIN

template <class T>
using Vector4 = T __attribute__((ext_vector_type(4)));

#define NC_MFMA(instruction, In, Sum, a, b)                                                               \
  c = __builtin_bit_cast(                                                                                 \
      Words<4>, __builtin_amdgcn_mfma_##instruction(__builtin_bit_cast(In, a), __builtin_bit_cast(In, b), \
                                                    __builtin_bit_cast(Vector4<Sum>, c), 0, 0, 0))

// 16 rows by 16 columns, over 32 bytes of K.
NC_DEVICE Words<4> mfma([[maybe_unused]] DType dtype, [[maybe_unused]] const Words<2>& a,
                        [[maybe_unused]] const Words<2>& b, Words<4> c) {
#if NC_AMD_MFMA
  switch (dtype) {
    case DType::bf16: NC_MFMA(f32_16x16x16bf16_1k, Vector4<int16_t>, float, a, b); break;
    case DType::fp16: NC_MFMA(f32_16x16x16f16, Vector4<_Float16>, float, a, b); break;
#if defined(__gfx90a__)
    case DType::int8:
      NC_MFMA(i32_16x16x16i8, int, int, a.word[0], b.word[0]);
      NC_MFMA(i32_16x16x16i8, int, int, a.word[1], b.word[1]);
      break;
    default: __builtin_trap();
#else
    case DType::int8: NC_MFMA(i32_16x16x32_i8, int64_t, int, a, b); break;
    case DType::e5m2: NC_MFMA(f32_16x16x32_bf8_bf8, int64_t, float, a, b); break;
    default: NC_MFMA(f32_16x16x32_fp8_fp8, int64_t, float, a, b); break;
#endif
  }
#endif
  return c;
}

#undef NC_MFMA

template <class T>
using Vector8 = T __attribute__((ext_vector_type(8)));
template <class T>
using Vector16 = T __attribute__((ext_vector_type(16)));

#define NC_WMMA(instruction, In)                                                         \
  __builtin_bit_cast(Words<8>, __builtin_amdgcn_wmma_f32_16x16x16_##instruction(         \
                                   __builtin_bit_cast(In, a), __builtin_bit_cast(In, b), \
                                   __builtin_bit_cast(Vector8<float>, c)))
#define NC_SIGNED_WMMA(instruction, In)                                                              \
  __builtin_bit_cast(Words<8>, __builtin_amdgcn_wmma_i32_16x16x16_##instruction(                     \
                                   true, __builtin_bit_cast(In, a), true, __builtin_bit_cast(In, b), \
                                   __builtin_bit_cast(Vector8<int>, c), false))

// 16 rows by 16 columns, over 16 elements of K. On gfx11 a lane holds all 16, and on gfx12 it holds eight.
template <DType T, int N>
NC_DEVICE Words<8> wmma([[maybe_unused]] const Words<N>& a, [[maybe_unused]] const Words<N>& b, Words<8> c) {
#if NC_AMD_WMMA == 11
  if constexpr (T == DType::int8) c = NC_SIGNED_WMMA(iu8_w32, Vector4<int>);
  if constexpr (T == DType::bf16) c = NC_WMMA(bf16_w32, Vector16<int16_t>);
  if constexpr (T == DType::fp16) c = NC_WMMA(f16_w32, Vector16<_Float16>);
#elif NC_AMD_WMMA == 12
  if constexpr (T == DType::int8) c = NC_SIGNED_WMMA(iu8_w32_gfx12, Vector2<int>);
  if constexpr (T == DType::bf16) c = NC_WMMA(bf16_w32_gfx12, Vector8<int16_t>);
  if constexpr (T == DType::fp16) c = NC_WMMA(f16_w32_gfx12, Vector8<_Float16>);
  if constexpr (T == DType::e4m3) c = NC_WMMA(fp8_fp8_w32_gfx12, Vector2<int>);
  if constexpr (T == DType::e5m2) c = NC_WMMA(bf8_bf8_w32_gfx12, Vector2<int>);
#endif
  // Else the compiler puts every product off until a whole step's operands are in registers, and spills.
  auto sums = __builtin_bit_cast(Vector8<uint32_t>, c);
  asm volatile("" : "+v"(sums) : : "memory");
  return __builtin_bit_cast(Words<8>, sums);
}

#undef NC_WMMA
#undef NC_SIGNED_WMMA

}  // namespace amdgcn
}  // namespace narrowcast::device
