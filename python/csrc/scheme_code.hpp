// A scheme as the operators take it: one integer, and three optional numbers. narrowcast/_core/scheme.py
// packs it.
#pragma once

#include <cstdint>
#include <optional>

#include "narrowcast/narrowcast.hpp"

namespace narrowcast::python {

using Number = std::optional<double>;

inline std::optional<float> to_float(Number number) {
  return number ? std::optional(static_cast<float>(*number)) : std::nullopt;
}

inline Scheme scheme_of(int64_t code, Number code_max = {}, Number min_scale = {}, Number amax_limit = {}) {
  const auto nibble = [code](int index) { return static_cast<uint8_t>((code >> (4 * index)) & 0xF); };
  const auto size = [code](int shift) { return static_cast<int>((code >> shift) & 0xFFFF) - 1; };
  return {.format = static_cast<Format>(nibble(0)),
          .block = {size(24), size(40)},
          .scale_format = static_cast<ScaleFormat>(nibble(1)),
          .pow2 = static_cast<Pow2>(nibble(2)),
          .scale_layout = static_cast<ScaleLayout>(nibble(3)),
          .code_max = to_float(code_max),
          .min_scale = to_float(min_scale),
          .amax_limit = to_float(amax_limit),
          .rounding = static_cast<Rounding>(nibble(4)),
          .zero_point = nibble(5) != 0};
}

// The inverse, without the three numbers.
inline int64_t code_of(const Scheme& scheme) {
  const auto at = [](auto value, int shift) { return static_cast<int64_t>(value) << shift; };
  return at(scheme.format, 0) | at(scheme.scale_format, 4) | at(scheme.pow2, 8) |
         at(scheme.scale_layout, 12) | at(scheme.rounding, 16) | at(scheme.zero_point, 20) |
         at(scheme.block.rows + 1, 24) | at(scheme.block.columns + 1, 40);
}

}  // namespace narrowcast::python
