#pragma once

#include <cstdint>

#include "narrowcast/device/hardware.hpp"
#include "narrowcast/device/isa.hpp"
#include "narrowcast/tensor.hpp"

#define NC_HAS_PTX 1

#if defined(__CUDA_ARCH__)
#define NC_SM __CUDA_ARCH__
#else
#define NC_SM 0
#endif

// Plain sm_100 and sm_120 lack the FP4 conversions. CUDA 12.8 names each target that has them.
#if NC_SM >= 1000 && (defined(__CUDA_ARCH_FAMILY_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || \
                      defined(__CUDA_ARCH_FEAT_SM101_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL))
#define NC_SM_FP4 1
#else
#define NC_SM_FP4 0
#endif

namespace narrowcast::device {

inline constexpr MatrixUnit kMatrixUnits[]{MatrixUnit::mma_sync};

NC_DEVICE constexpr Isa isa() {
  return {.wave_size = 32,
          .wave_reduce = true,
          .ptx = true,
          .ptx_fp8 = NC_SM >= 890,
          .ptx_fp4 = NC_SM_FP4 != 0,
          .matrix_unit = MatrixUnit::mma_sync};
}

NC_DEVICE uint32_t shuffle_xor(uint32_t value, uint32_t lane_mask) {
  return __shfl_xor_sync(0xFFFFFFFFU, value, static_cast<int>(lane_mask));
}

NC_DEVICE uint32_t shuffle(uint32_t value, uint32_t lane) {
  return __shfl_sync(0xFFFFFFFFU, value, static_cast<int>(lane));
}

// A bit for each lane, with the first lane's lowest.
NC_DEVICE uint64_t ballot(bool vote) { return __ballot_sync(0xFFFFFFFFU, vote); }

NC_DEVICE uint32_t wave_max(uint32_t value) { return __reduce_max_sync(0xFFFFFFFFU, value); }

// Lets the next kernel start its prologue, and waits until all that came before is complete and visible.
// Signalling any earlier measures slower.
NC_DEVICE void wait_for_inputs([[maybe_unused]] Next next = Next::at_once) {
#if NC_SM >= 900
  if (next == Next::at_once) asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (next == Next::after_wait) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Keeps the compiler from putting off the computation of a float, or of 64 bits, until its first use.
NC_DEVICE void compute_now(float& value) { asm volatile("" : "+f"(value)); }
template <class T>
NC_DEVICE void compute_now(T& value) {
  asm volatile("" : "+l"(value));
}

// Hides a value's known bits, so that adding a constant to it stays an instruction's offset.
NC_DEVICE uint32_t opaque(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

// The compiler moves no load past this. Every lane must reach it.
NC_DEVICE void keep_load_order() { __syncwarp(); }

NC_DEVICE float divide(float a, float b) { return __fdiv_rn(a, b); }
NC_DEVICE float clamp(float value, float low, float high) { return fminf(fmaxf(value, low), high); }

NC_DEVICE float max_or_nan(float value, float least) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(least));
  return value;
}

NC_DEVICE float rough_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

NC_DEVICE float rough_rsqrt(float value) { return rsqrtf(value); }

NC_DEVICE float rough_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Correctly rounded from 2^-126 to 2^100: what rcp.rn compiles to, without its branch for the other cases.
// PTX does not promise that, so a hardware test tries every significand.
NC_DEVICE float reciprocal(float value) {
  const float estimate = rough_reciprocal(value);
  return fmaf(estimate, fmaf(-value, estimate, 1.0F), estimate);
}

// The larger magnitude in each 16-bit half, or a NaN if either is one. The sign bits are unspecified.
template <DType T>
NC_DEVICE uint32_t max_magnitudes(uint32_t a, uint32_t b) {
  uint32_t result = 0;
#if NC_SM >= 860
  if constexpr (T == DType::bf16) {  // NOLINT(bugprone-branch-clone): the instructions differ
    asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
#else
  if constexpr (T == DType::bf16) {
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a & 0x7FFF7FFFU), "r"(b & 0x7FFF7FFFU));
  } else {
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a & 0x7FFF7FFFU), "r"(b & 0x7FFF7FFFU));
  }
#endif
  return result;
}

NC_DEVICE FloatPair widen_fp16(uint32_t pair) {
  FloatPair result{};
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(result.low), "=f"(result.high)
      : "r"(pair));
  return result;
}

// Rounds to nearest. Overflow gives infinity, and NaN gives some NaN.
template <DType T>
NC_DEVICE uint32_t pack_halves(float low, float high) {
  uint32_t result = 0;
  if constexpr (T == DType::bf16) {  // NOLINT(bugprone-branch-clone): the instructions differ
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  }
  return result;
}

// Operands are in PTX's order: the first goes to the upper half. Call only what isa() promises.
namespace ptx {

#if NC_SM >= 890
#define NC_FP8_ASM(...) asm(__VA_ARGS__)
#else
#define NC_FP8_ASM(...) __trap()
#endif
#if NC_SM_FP4
#define NC_FP4_ASM(...) asm(__VA_ARGS__)
#else
#define NC_FP4_ASM(...) __trap()
#endif

NC_DEVICE uint16_t cvt_e4m3x2_f32([[maybe_unused]] float high, [[maybe_unused]] float low) {
  uint16_t result = 0;
  NC_FP8_ASM("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(result) : "f"(high), "f"(low));
  return result;
}

NC_DEVICE uint16_t cvt_e5m2x2_f32([[maybe_unused]] float high, [[maybe_unused]] float low) {
  uint16_t result = 0;
  NC_FP8_ASM("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(result) : "f"(high), "f"(low));
  return result;
}

// mov.b32, which the assembler merges into the conversions that feed it.
NC_DEVICE uint32_t join(uint16_t high, uint16_t low) {
  uint32_t result = 0;
  asm("mov.b32 %0, {%1, %2};" : "=r"(result) : "h"(low), "h"(high));
  return result;
}

NC_DEVICE uint32_t cvt_f16x2_e4m3x2([[maybe_unused]] uint16_t pair) {
  uint32_t result = 0;
  NC_FP8_ASM("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(pair));
  return result;
}

NC_DEVICE uint32_t cvt_e2m1x2_f32([[maybe_unused]] float high, [[maybe_unused]] float low) {
  uint32_t result = 0;
  NC_FP4_ASM("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; cvt.u32.u8 %0, pair; }" : "=r"(
                 result) : "f"(high),
             "f"(low));
  return result;
}

NC_DEVICE uint32_t cvt_f16x2_e2m1x2([[maybe_unused]] uint32_t pair) {
  uint32_t result = 0;
  NC_FP4_ASM(
      "{ .reg .b8 pair, unused<3>; mov.b32 {pair, unused0, unused1, unused2}, %1;"
      " cvt.rn.f16x2.e2m1x2 %0, pair; }" : "=r"(result) : "r"(pair));
  return result;
}

#define NC_MMA(shape_and_types)                                                                          \
  "mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(c.word[0]),                                                                                 \
        "+r"(c.word[1]),                                                                                 \
        "+r"(c.word[2]),                                                                                 \
        "+r"(c.word[3])                                                                                  \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), "r"(b.word[1])

// 16 rows by 8 columns, over 32 bytes of K.
NC_DEVICE Words<4> mma(DType dtype, const Words<4>& a, const Words<2>& b, Words<4> c) {
  switch (dtype) {
    // NOLINTNEXTLINE(bugprone-branch-clone): the instructions differ
    case DType::int8: asm(NC_MMA("m16n8k32.row.col.s32.s8.s8.s32")); break;
    case DType::bf16: asm(NC_MMA("m16n8k16.row.col.f32.bf16.bf16.f32")); break;
    case DType::fp16: asm(NC_MMA("m16n8k16.row.col.f32.f16.f16.f32")); break;
    case DType::e4m3: NC_FP8_ASM(NC_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32")); break;
    default: NC_FP8_ASM(NC_MMA("m16n8k32.row.col.f32.e5m2.e5m2.f32")); break;
  }
  return c;
}

#undef NC_MMA
#undef NC_FP8_ASM
#undef NC_FP4_ASM

NC_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
NC_DEVICE Words<4> ldmatrix(uint32_t row) {
  Words<4> pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs.word[0]), "=r"(pairs.word[1]), "=r"(pairs.word[2]), "=r"(pairs.word[3])
               : "r"(row)
               : "memory");
  return pairs;
}
NC_DEVICE Words<4> ldmatrix(const void* row) { return ldmatrix(shared_address(row)); }

// Copies 16 bytes. Unless they are `inside` their tensor it reads nothing, and writes zeros.
template <int PrefetchBytes = 128>
NC_DEVICE void cp_async(void* to, const void* from, bool inside) {
  asm volatile(
      "{ .reg .pred outside; setp.eq.b32 outside, %2, 0; cp.async.cg.shared.global.L2::%3B [%0], [%1], 16, "
      "outside; }" ::"r"(shared_address(to)),
      "l"(from), "r"(uint32_t{inside}), "n"(PrefetchBytes)
      : "memory");
}

NC_DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
NC_DEVICE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Rounds and saturates two values into the low bytes, above which go the low bytes of `upper`.
NC_DEVICE uint32_t cvt_pack_s8_f32(float high, float low, uint32_t upper) {
  uint32_t result = 0;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;"
      : "=r"(result)
      : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)), "r"(upper));
  return result;
}

}  // namespace ptx
}  // namespace narrowcast::device
