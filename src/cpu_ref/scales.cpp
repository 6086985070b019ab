#include "cpu_ref/scales.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::cpu_ref {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

float limited_amax(const Scheme& scheme, const Range& range) {
  return std::min(range.amax(), scheme.amax_limit.value_or(std::numeric_limits<float>::infinity()));
}

// Powers of two are worked out in double, where none overflows or underflows.
double power_below(double value) { return value == 0 ? 0 : std::ldexp(1.0, std::ilogb(value)); }
double power_above(double value) { return power_below(value) == value ? value : 2 * power_below(value); }

float power_of_two_scale(const Scheme& scheme, float amax) {
  const float code_max = formats::code_max(scheme);
  double scale = 0;
  if (scheme.pow2 == Pow2::up) {
    scale = power_above(amax / code_max);
  } else {
    const int mantissa_bits = formats::facts_of(scheme.format).minifloat.mantissa_bits;
    const double half_step =
        scheme.pow2 == Pow2::even ? std::ldexp(power_below(amax), -mantissa_bits - 1) : 0;
    scale = power_below(amax + half_step) / power_below(code_max);
  }
  const double largest = power_below(formats::largest_finite(formats::scale_dtype(scheme.scale_format)));
  return static_cast<float>(std::min(std::max(scale, power_above(formats::min_scale(scheme))), largest));
}

}  // namespace

float Range::amax() const { return std::isnan(high) ? kNan : std::max(std::abs(low), high); }

void Range::include(const Range& other) {
  const bool nan = std::isnan(high) || std::isnan(other.high);
  low = nan ? kNan : std::min(low, other.low);
  high = nan ? kNan : std::max(high, other.high);
}

BlockScale dynamic_scale(const Scheme& scheme, const Range& range, float global_scale) {
  const DType dtype = formats::scale_dtype(scheme.scale_format);
  const float lowest = formats::lowest_value(scheme.format);
  const float highest = formats::highest_value(scheme.format);
  const float span = scheme.zero_point ? range.high - range.low : range.amax();
  if (!std::isfinite(span) || !std::isfinite(global_scale) || global_scale <= 0) {
    return {.bits = formats::from_float(dtype, kNan), .divisor = kNan, .nan_block = true};
  }

  float scale = 0;
  if (scheme.zero_point) {
    scale = std::max(span / (highest - lowest), formats::min_scale(scheme));
  } else if (scheme.pow2 != Pow2::none) {
    scale = power_of_two_scale(scheme, limited_amax(scheme, range));
  } else {
    scale = std::max(limited_amax(scheme, range) / formats::code_max(scheme) / global_scale,
                     formats::min_scale(scheme));
  }

  BlockScale result{.bits = formats::from_float(dtype, std::min(scale, formats::largest_finite(dtype)))};
  const float stored = formats::to_float(dtype, result.bits);
  result.divisor = stored * global_scale;
  if (scheme.zero_point) {
    result.zero_point =
        static_cast<int32_t>(std::clamp(std::rint(lowest - range.low / stored), lowest, highest));
  }
  return result;
}

float dynamic_global_scale(const Scheme& scheme, float largest_block_scale, const Range& tensor) {
  if (!std::isfinite(tensor.amax())) return kNan;
  return std::max(limited_amax(scheme, tensor) / (largest_block_scale * formats::code_max(scheme)),
                  0x1p-126F);
}

}  // namespace narrowcast::cpu_ref
