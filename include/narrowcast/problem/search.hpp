// The contract of the search for scales, which the reference and the kernel share. docs/numerics.md has it in
// words.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/problem/operands.hpp"

namespace narrowcast::problem {

// A row of weights for each matrix. Absent when `values` is.
struct Importance {
  Array values{};
  formats::IndexDivisor rows_per_matrix{};

  NC_INLINE constexpr uint64_t index_of(formats::Cell cell, uint32_t columns) const {
    return uint64_t{rows_per_matrix.divide(cell.row).quotient} * columns + cell.column;
  }
};

// A candidate is the plain scale of a block whose extremes are multiplied by a factor. The first factor is 1,
// and a later one wins only with a smaller error.
//
// An integer's steps are even, so only a smaller scale can gain. A float's grow, so a larger one can too.
NC_INLINE constexpr uint32_t candidate_count(Format format) { return formats::is_integer(format) ? 24 : 26; }

NC_INLINE constexpr float candidate_factor(Format format, uint32_t index) {
  const auto i = static_cast<float>(index);
  return formats::is_integer(format) || index == 0 ? 1 - i * 0x1p-5F : (7 + i) * 0x1p-4F;
}

inline constexpr uint32_t kMostCandidates = 26;

// A block's runs of kErrorRun columns are dealt out in turn to kErrorSums sums. Neighbouring sums are then
// added in pairs, until one is left.
inline constexpr uint32_t kErrorRun = 8;
inline constexpr uint32_t kErrorSums = 32;

// With NaN no error is less than the first, so the block keeps its plain scale.
NC_INLINE constexpr float weight_or_nan(float weight) {
  return weight >= 0 && formats::is_finite(weight) ? weight : formats::float_of(formats::kNanBits);
}

NC_INLINE constexpr float weighted_error(float value, float code, int32_t zero_point, float scale,
                                         float weight) {
  const float error = (code - static_cast<float>(zero_point)) * scale - value;
  return error * error * weight;
}

}  // namespace narrowcast::problem
