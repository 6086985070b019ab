// An MXFP4 weight on FP8 tensor cores. A row whose scales lie close together *folds*: each weight, over the
// row's largest scale and times 2^kFoldUp, is exactly a normal e4m3 number. Prepacking keeps that scale's
// exponent for each row.
#pragma once

#include <cstdint>

#include "narrowcast/problem/linear.hpp"

namespace narrowcast::problem {

inline constexpr int kFoldUp = 6;
inline constexpr uint32_t kFoldRange = 11;  // the most that a scale's exponent may lie below the row's
inline constexpr uint32_t kNoFold = 0xFF;   // in place of a row's exponent; it is also e8m0's NaN

// load(address) reads a byte of the plain weight.
template <class Load>
NC_INLINE constexpr uint8_t row_exponent(const Prepack& problem, uint32_t batch, uint32_t row, Load load) {
  const Operand& w = problem.plain;
  const auto is_zero = [&](uint32_t first) {
    uint32_t codes = 0;
    for (uint32_t column = first; column < formats::smaller(first + 32, problem.k); column += 2)
      codes |= load(w.at(batch, {row, column}));
    return (codes & 0x77) == 0;
  };
  // A group of zeros folds whatever its scale is, but few rows need their codes read to show that they fold.
  for (int reads_codes = 0; reads_codes < 2; ++reads_codes) {
    uint32_t least = kNoFold;
    uint32_t most = 0;
    for (uint32_t column = 0; column < problem.k; column += 32) {
      const uint32_t exponent = load(w.scale.data + w.scale_index(batch, {row, column}));
      if (reads_codes != 0 && exponent != kNoFold && is_zero(column)) continue;
      least = formats::smaller(least, exponent);
      most = formats::larger(most, exponent);
    }
    if (most <= least + kFoldRange) return static_cast<uint8_t>(most);
  }
  return kNoFold;
}

}  // namespace narrowcast::problem
