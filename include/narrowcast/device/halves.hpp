// Arithmetic on two fp16 or bf16 values in a register. Targets without the instructions go through fp32.
#pragma once

#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast::device {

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

// The bits of `ones` where `mask` is set, and else those of `zeros`. nvcc would merge a later mask into both.
NC_DEVICE uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
#if defined(__CUDA_ARCH__)
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(result) : "r"(ones), "r"(mask), "r"(zeros));
  return result;
#else
  return (ones & mask) | (zeros & ~mask);
#endif
}

// Each hexadecimal digit of `selector` fills a byte of the result: 0 to 3 with that byte of `word`, and 4
// with zero.
NC_DEVICE uint32_t select_bytes(uint32_t word, uint32_t selector) {
#if defined(__CUDA_ARCH__)
  return __byte_perm(word, 0, selector);
#elif defined(__HIP_DEVICE_COMPILE__)
  return __builtin_amdgcn_perm(
      0, word, (selector & 7) | (selector & 0x70) << 4 | (selector & 0x700) << 8 | (selector & 0x7000) << 12);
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

// NOLINTBEGIN(bugprone-branch-clone): the instructions differ
template <DType T>
struct Halves {
  uint32_t bits;

  static NC_DEVICE Halves of(float low, float high) { return {pack_halves<T>(low, high)}; }

  // 2^exponent twice, which must be a normal number.
  static NC_DEVICE constexpr Halves power_of_two(int exponent) {
    return {0x10001U * (T == DType::bf16 ? (exponent + 127) << 7 : (exponent + 15) << 10)};
  }

  // The two codes in one half of a word, times 2^-Down.
  template <int Down = 0>
  static NC_DEVICE Halves of_e4m3(uint32_t word, int half) {
#ifdef NC_HAS_PTX
    if (isa().ptx_fp8) {
      const uint32_t pair = ptx::cvt_f16x2_e4m3x2(static_cast<uint16_t>(word >> 16 * half));
      const Halves values = T == DType::fp16 ? Halves{pair} : of(widen_fp16(pair).low, widen_fp16(pair).high);
      return Down == 0 ? values : values.times_power_of_two(-Down);
    }
#endif
    // A code moves to the bottom of the exponent. Only NaN carries out of its seven bits, and that carry
    // fills the rest of the exponent.
    constexpr int kShift = T == DType::fp16 ? 1 : 4;
    const uint32_t codes = select_bytes(word, 0x1404 + 0x2020 * half);
    const uint32_t magnitudes = (codes & 0x7F007F00) >> kShift;
    const uint32_t carries = (magnitudes + (0x1000100 >> kShift)) & 0x80008000 >> kShift;
    return Halves{mask_and_flip(codes, 0x80008000, carries * ((1 << kShift) - 1) + magnitudes)}
        .times_power_of_two((T == DType::fp16 ? 8 : 120) - Down);
  }

#if defined(__CUDA_ARCH__)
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

// Before sm_90, fma is bf16's only packed instruction.
#define NC_OPERATOR(symbol, instruction, by_fma)                                                  \
  NC_DEVICE Halves operator symbol(Halves other) const {                                          \
    Halves result{};                                                                              \
    if constexpr (T == DType::fp16) {                                                             \
      asm(instruction ".rn.f16x2 %0, %1, %2;" : "=r"(result.bits) : "r"(bits), "r"(other.bits));  \
    } else if constexpr (__CUDA_ARCH__ >= 900) {                                                  \
      asm(instruction ".rn.bf16x2 %0, %1, %2;" : "=r"(result.bits) : "r"(bits), "r"(other.bits)); \
    } else {                                                                                      \
      result = by_fma;                                                                            \
    }                                                                                             \
    return result;                                                                                \
  }
  NC_OPERATOR(+, "add", fma(power_of_two(0), other))
  NC_OPERATOR(-, "sub", other.fma({power_of_two(0).bits | 0x80008000}, *this))
  NC_OPERATOR(*, "mul", fma(other, {0x80008000}))
#undef NC_OPERATOR

  NC_DEVICE Halves times_power_of_two(int exponent) const { return *this * power_of_two(exponent); }
#else
  NC_DEVICE Halves twice(int half) const { return {select_bytes(bits, 0x1010 + 0x2222 * half)}; }

  // This may round twice, and so differ from NVIDIA's instruction by a unit in the last place.
  NC_DEVICE Halves fma(Halves factor, Halves addend) const {
    return each<false>([](auto a, auto b, auto c) { return fused(a, b, c); }, *this, factor, addend);
  }
  NC_DEVICE Halves operator*(Halves other) const {
    return each<false>([](auto a, auto b) { return a * b; }, *this, other);
  }

  // The type must hold the results of these three exactly, which saves rounding them.
  NC_DEVICE Halves operator+(Halves other) const {
    return each<true>([](auto a, auto b) { return a + b; }, *this, other);
  }
  NC_DEVICE Halves operator-(Halves other) const {
    return each<true>([](auto a, auto b) { return a - b; }, *this, other);
  }
  NC_DEVICE Halves times_power_of_two(int exponent) const {
    return each<T == DType::bf16>([](auto a, auto b) { return a * b; }, *this, power_of_two(exponent));
  }

 private:
  static NC_DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
#if defined(__HIP__)
  using Packed = Vector2<_Float16>;
  static NC_DEVICE Packed fused(Packed a, Packed b, Packed c) { return __builtin_elementwise_fma(a, b, c); }
#endif

  template <bool Exact, class Operation, class... Operands>
  static NC_DEVICE Halves each(Operation operation, Operands... operands) {
#if defined(__HIP__)
    if constexpr (T == DType::fp16)
      return {__builtin_bit_cast(uint32_t, operation(__builtin_bit_cast(Packed, operands.bits)...))};
#endif
    const float low = operation(widen_pair(T, operands.bits).low...);
    const float high = operation(widen_pair(T, operands.bits).high...);
    if (T == DType::fp16) return of(low, high);
    const uint32_t low_bits = formats::bits_of(low);
    const uint32_t high_bits = formats::bits_of(high);
    // A NaN that comes from bf16 values has no low bits, so rounding leaves it one.
    const auto rounded = [](uint32_t word) { return Exact ? word : word + 0x7FFF + (word >> 16 & 1); };
#if defined(__HIP_DEVICE_COMPILE__)
    // Knowing this, the compiler hands the floats straight to the next operation.
    __builtin_assume(!Exact || (low_bits & 0xFFFF) == 0);
    __builtin_assume(!Exact || (high_bits & 0xFFFF) == 0);
#endif
    return {rounded(low_bits) >> 16 | (rounded(high_bits) & 0xFFFF0000)};
  }
#endif
};
// NOLINTEND(bugprone-branch-clone)

}  // namespace narrowcast::device
