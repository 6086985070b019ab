// Arithmetic on two fp16 or bf16 values in a register.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast::device::sm90 {

// NOLINTBEGIN(bugprone-branch-clone): the instructions differ
template <DType T>
struct Halves {
  uint32_t bits;

  static NC_DEVICE Halves of(float low, float high) { return {narrow_pair<T>(low, high)}; }

  // 2^exponent twice, which must be a normal number.
  static NC_DEVICE constexpr Halves power_of_two(int exponent) {
    return {0x10001U * (T == DType::bf16 ? (exponent + 127) << 7 : (exponent + 15) << 10)};
  }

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
  NC_OPERATOR(+, "add")
  NC_OPERATOR(-, "sub")
  NC_OPERATOR(*, "mul")
#undef NC_OPERATOR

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
};
// NOLINTEND(bugprone-branch-clone)

// (bits & mask) ^ flips. Given two constants, the compiler would take two instructions.
NC_DEVICE uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flips));
  return result;
}

}  // namespace narrowcast::device::sm90
