// Arithmetic on two fp16 or bf16 values in a register. Targets without the instructions go through fp32.
#pragma once

#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/tensor.hpp"

// Packed bf16 addition and multiplication begin with sm_90.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define NC_PACKED_HALVES 1
#else
#define NC_PACKED_HALVES 0
#endif

namespace narrowcast::device {

// NOLINTBEGIN(bugprone-branch-clone): the instructions differ
template <DType T>
struct Halves {
  uint32_t bits;

  static NC_DEVICE Halves of(float low, float high) { return {pack_halves<T>(low, high)}; }

  // 2^exponent twice, which must be a normal number.
  static NC_DEVICE constexpr Halves power_of_two(int exponent) {
    return {0x10001U * (T == DType::bf16 ? (exponent + 127) << 7 : (exponent + 15) << 10)};
  }

  static NC_DEVICE Halves of_e4m3(uint16_t codes) {
#ifdef NC_HAS_PTX
    if (T == DType::fp16 && isa().ptx_fp8) return {ptx::cvt_f16x2_e4m3x2(codes)};
#endif
    const auto [low, high] = decode_pair<Format::e4m3>(codes);
    return of(low, high);
  }

#if NC_PACKED_HALVES
  // One of the two, twice. As an operand this costs no instruction.
  NC_DEVICE Halves twice(int half) const {
    Halves result{};
    if (half == 0) {
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }"
          : "=r"(result.bits)
          : "r"(bits));
    } else {
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }"
          : "=r"(result.bits)
          : "r"(bits));
    }
    return result;
  }

#define NC_OPERATOR(symbol, instruction)                                                          \
  NC_DEVICE Halves operator symbol(Halves other) const {                                          \
    Halves result{};                                                                              \
    if constexpr (T == DType::bf16) {                                                             \
      asm(instruction ".rn.bf16x2 %0, %1, %2;" : "=r"(result.bits) : "r"(bits), "r"(other.bits)); \
    } else {                                                                                      \
      asm(instruction ".rn.f16x2 %0, %1, %2;" : "=r"(result.bits) : "r"(bits), "r"(other.bits));  \
    }                                                                                             \
    return result;                                                                                \
  }

  NC_DEVICE Halves fma(Halves factor, Halves addend) const {
    Halves result{};
    if constexpr (T == DType::bf16) {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;"
          : "=r"(result.bits)
          : "r"(bits), "r"(factor.bits), "r"(addend.bits));
    } else {
      asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result.bits) : "r"(bits), "r"(factor.bits), "r"(addend.bits));
    }
    return result;
  }
#else
  NC_DEVICE Halves twice(int half) const { return {(bits >> 16 * half & 0xFFFF) * 0x10001U}; }

#define NC_OPERATOR(symbol, instruction)                 \
  NC_DEVICE Halves operator symbol(Halves other) const { \
    const FloatPair a = widen_pair(T, bits);             \
    const FloatPair b = widen_pair(T, other.bits);       \
    return of(a.low symbol b.low, a.high symbol b.high); \
  }

  // This rounds twice, so it may differ from the instruction by a unit in the last place.
  NC_DEVICE Halves fma(Halves factor, Halves addend) const {
    const FloatPair a = widen_pair(T, bits);
    const FloatPair b = widen_pair(T, factor.bits);
    const FloatPair c = widen_pair(T, addend.bits);
    return of(fmaf(a.low, b.low, c.low), fmaf(a.high, b.high, c.high));
  }
#endif

  NC_OPERATOR(+, "add")
  NC_OPERATOR(-, "sub")
  NC_OPERATOR(*, "mul")
#undef NC_OPERATOR
};
// NOLINTEND(bugprone-branch-clone)

// (bits & mask) ^ flips. Given two constants, nvcc would take two instructions.
NC_DEVICE uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
#if defined(__CUDA_ARCH__)
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flips));
  return result;
#else
  return (bits & mask) ^ flips;
#endif
}

// Each hexadecimal digit of `selector` fills a byte of the result: 0 to 3 with that byte of `word`, and 4
// with zero.
NC_DEVICE uint32_t select_bytes(uint32_t word, uint32_t selector) {
#if defined(__CUDA_ARCH__)
  return __byte_perm(word, 0, selector);
#else
  uint32_t result = 0;
  NC_UNROLL
  for (uint32_t i = 0; i < 4; ++i)
    result |= static_cast<uint32_t>(uint64_t{word} >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
#endif
}

// The larger in each half, as unsigned integers.
NC_DEVICE uint32_t max_uint16_pairs(uint32_t a, uint32_t b) {
#if defined(__CUDA_ARCH__)
  return __vmaxu2(a, b);
#else
  return formats::larger(a & 0xFFFFU, b & 0xFFFFU) | formats::larger(a & 0xFFFF0000U, b & 0xFFFF0000U);
#endif
}

}  // namespace narrowcast::device

#undef NC_PACKED_HALVES
