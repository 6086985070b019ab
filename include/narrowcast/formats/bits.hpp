// Everything in formats/ is constexpr, which makes it callable from host and device code alike.
#pragma once

#include <cstdint>

// Kernels count on inlining to fold the switches on formats that they have pinned.
#define NC_INLINE __attribute__((always_inline)) inline

namespace narrowcast::formats {

inline constexpr uint32_t kSignBit = 0x80000000U;
inline constexpr uint32_t kInfinityBits = 0x7F800000U;
inline constexpr uint32_t kNanBits = 0x7FC00000U;

NC_INLINE constexpr uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
NC_INLINE constexpr float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// As integers, magnitudes keep their order, and NaN comes out above infinity.
NC_INLINE constexpr uint32_t magnitude_bits(float value) { return bits_of(value) & ~kSignBit; }
NC_INLINE constexpr bool is_finite(float value) { return magnitude_bits(value) < kInfinityBits; }
NC_INLINE constexpr bool is_nan(float value) { return magnitude_bits(value) > kInfinityBits; }

// For exponents from -127 to 127.
NC_INLINE constexpr float power_of_two(int exponent) {
  return float_of(exponent == -127 ? 1U << 22 : static_cast<uint32_t>(exponent + 127) << 23);
}

// By value, unlike std::min and std::max: device code cannot refer to a host constant.
template <class T>
NC_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
NC_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

NC_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
NC_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Divides by a number known on the host with one multiplication. Exact while (n + 1) * divisor < 2^64.
class IndexDivisor {
 public:
  constexpr IndexDivisor() = default;
  constexpr explicit IndexDivisor(uint32_t divisor)
      : multiplier_(~uint64_t{0} / larger(divisor, 1U)), divisor_(larger(divisor, 1U)) {}

  struct Result {
    uint32_t quotient;
    uint32_t remainder;
  };

  NC_INLINE constexpr Result divide(uint64_t n) const {
    const auto quotient = static_cast<uint32_t>((static_cast<__uint128_t>(n + 1) * multiplier_) >> 64);
    return {quotient, static_cast<uint32_t>(n) - quotient * divisor_};
  }

  NC_INLINE constexpr uint32_t value() const { return divisor_; }

 private:
  uint64_t multiplier_ = ~uint64_t{0};
  uint32_t divisor_ = 1;
};

}  // namespace narrowcast::formats
