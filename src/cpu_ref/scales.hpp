// The formulas for dynamic scales.
#pragma once

#include <cstdint>

#include "narrowcast/scheme.hpp"

namespace narrowcast::cpu_ref {

// min(min x, 0) and max(max x, 0). Both are NaN if any x is.
struct Range {
  float low = 0;
  float high = 0;

  float amax() const;
  void include(const Range& other);
};

struct BlockScale {
  uint32_t bits = 0;  // as stored
  float divisor = 1;
  int32_t zero_point = 0;
  bool nan_block = false;

  bool operator==(const BlockScale&) const = default;
};

// `global_scale` is 1 unless the scheme has two levels.
BlockScale dynamic_scale(const Scheme& scheme, const Range& range, float global_scale);

float dynamic_global_scale(const Scheme& scheme, float largest_block_scale, const Range& tensor);

}  // namespace narrowcast::cpu_ref
