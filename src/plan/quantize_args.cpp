#include "plan/quantize_args.hpp"

#include <algorithm>
#include <cstdint>

#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::plan {
namespace {

// These work on bits, since the calling thread may be flushing subnormals.
constexpr int32_t kMantissa = 0x7FFFFF;

int32_t bits_of(float value) { return static_cast<int32_t>(formats::bits_of(value)); }

int32_t exponent_field_above(float value) {
  return bits_of(value) <= bits_of(formats::power_of_two(-127)) ? 0 : (bits_of(value) + kMantissa) >> 23;
}

// The three rules differ only in which mantissas of amax carry into its exponent.
int32_t pow2_addend(const Scheme& scheme) {
  const int32_t code_max = bits_of(formats::code_max(scheme));
  int32_t carry = 0;
  if (scheme.pow2 == Pow2::up) carry = kMantissa - (code_max & kMantissa);
  if (scheme.pow2 == Pow2::even) carry = 1 << (22 - formats::facts_of(scheme.format).minifloat.mantissa_bits);
  return carry - ((code_max & ~kMantissa) - bits_of(1));
}

kernels::ScaleRule scale_rule(const problem::Quantize& problem) {
  const Scheme& scheme = problem.scheme;
  const float code_max = formats::code_max(scheme);
  return {
      .code_max = code_max,
      .code_max_reciprocal = 1 / code_max,
      .min_scale = formats::min_scale(scheme),
      .amax_limit = scheme.amax_limit.value_or(formats::largest_finite(DType::fp32)),
      .pow2_addend = pow2_addend(scheme),
      .min_exponent_field = exponent_field_above(formats::min_scale(scheme)),
      .max_exponent_field = bits_of(formats::largest_finite(formats::scale_dtype(scheme.scale_format))) >> 23,
      // amax / code_max is subnormal here, so it still rounds to 2^-127 one step past code_max * 2^-127.
      .pow2_underflow = scheme.pow2 == Pow2::up ? formats::bits_of(code_max) - (127U << 23) + 1 : 0,
      .format = scheme.format,
      .pow2 = scheme.pow2 != Pow2::none,
      .zero_point = scheme.zero_point,
      .toward_zero = scheme.rounding == Rounding::toward_zero,
      .saturate = problem.saturate,
      .amax_only = problem.amax_only,
      .is_static = problem.is_static(),
  };
}

kernels::Padding padding_of(const formats::ScaleGrid& grid) {
  if (!formats::is_tiled(grid.layout)) return {};
  const uint32_t right_width = grid.padded_columns - grid.columns;
  const uint64_t right_cells = uint64_t{grid.rows} * right_width;
  const uint32_t full_rows = grid.rows / grid.tile_rows() * grid.tile_rows();
  return {.cells = right_cells + uint64_t{grid.padded_rows - full_rows} * grid.padded_columns,
          .right_cells = right_cells,
          .last_rows_offset = uint64_t{full_rows} * grid.padded_columns,
          .right_width = formats::IndexDivisor(right_width),
          .tiles_across = formats::IndexDivisor(grid.padded_columns / grid.tile_columns())};
}

}  // namespace

kernels::QuantizeArgs quantize_args(const problem::Quantize& problem) {
  return {
      .codes = problem.codes,
      .rule = scale_rule(problem),
      .scale_grid = problem.scale_grid,
      .scale_value = problem.scale_value.value_or(1),
      .out_scale = problem.out.scale,
      .out_global_scale = problem.out.global_scale,
      .given_scale = problem.given.scale,
      .given_global_scale = problem.given.global_scale,
      .x = problem.x,
      .out_zero_point = problem.out.zero_point,
      .given_zero_point = problem.given.zero_point,
      .amax = problem.amax,
      .blocks = problem.blocks,
      .padding = problem.out.scale && !problem.scatter ? padding_of(problem.scale_grid) : kernels::Padding{},
      .scatter = problem.scatter,
      .importance = problem.importance};
}

}  // namespace narrowcast::plan
