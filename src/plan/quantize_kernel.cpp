// Which of a family's tuned quantizers can run a problem.
#include "plan/quantize_kernel.hpp"

#include <algorithm>
#include <cmath>

#include "narrowcast/formats/element.hpp"
#include "plan/select.hpp"

namespace narrowcast::plan {
namespace {

using formats::BlockKind;
using problem::Prologue;

int common_width(const problem::Quantize& problem) {
  const problem::Source& x = problem.x;
  const int value_bits = 8 * size_of(x.dtype);
  // Only the low bits of a stride matter.
  const problem::Pages& pages = problem.scatter.codes;
  const problem::Matrix codes{problem.codes.data,
                              problem.codes.row_bytes | pages.run_bytes | pages.page_bytes};
  int width = aligned_width(codes, problem.scatter ? 2 : x.rows, x.columns,
                            formats::code_bits(problem.scheme.format));
  if (x.transposed) return std::min(width, aligned_width(x.values, x.columns, x.rows, value_bits));
  for (const problem::Matrix& values : {x.values, x.residual, x.y, problem::Matrix{x.weight.data}})
    width = std::min(width, aligned_width(values, x.rows, x.columns, value_bits));
  return width;
}

Input input_of(const problem::Quantize& problem) {
  const problem::Source& x = problem.x;
  if (x.prologue == Prologue::gate)
    return x.activation == Activation::silu && !x.keeps_y ? Input::silu : Input::gated;
  if (x.channel_scale) return Input::smoothed;
  if (const int width = common_width(problem); width < 8) return width == 4 ? Input::by_fours : Input::ragged;
  if (x.prologue == Prologue::none || problem.is_static() || x.keeps_y || x.weight.dtype != x.dtype ||
      x.weight_offset != 0)
    return Input::aligned;
  return x.adds_residual ? Input::norm_with_residual : Input::norm;
}

// The widest pack that a tuned kernel may use; 0 if it needs what only the general kernel does.
int tuned_width(const problem::Quantize& problem, Family family) {
  const problem::Source& x = problem.x;
  const Scheme& scheme = problem.scheme;
  if (x.transposed != (family == Family::transposed) || (scheme.zero_point && problem.scatter)) return 0;
  if (family == Family::partials)
    return x.channel_scale ? 0 : aligned_width(x.values, x.rows, x.columns, 8 * size_of(x.dtype));
  if (problem.amax_only || !problem.saturate) return 0;
  if (family == Family::given_amax && problem.amax.dtype != DType::fp32) return 0;
  if (scheme.scale_format == ScaleFormat::e4m3 && !scheme.two_level()) return 0;
  // The short division by code_max could round a subnormal quotient wrongly in these cases.
  const float code_max = formats::code_max(scheme);
  if (code_max != std::floor(code_max) || (scheme.two_level() && scheme.amax_limit)) return 0;
  const bool given = problem.is_static() || family == Family::given_amax;
  if (given && problem.blocks.kind != BlockKind::tensor) return 0;
  return with_any_options(input_of(problem)) == Input::ragged ? 8 : common_width(problem);
}

}  // namespace

size_t kernel_for(const problem::Quantize& problem, Instance wish, const DeviceFacts& facts,
                  const Choices& choices) {
  wish.dtype = problem.x.dtype;
  if (problem.scheme.zero_point) wish.output = Output::zero_points;
  if (problem.scatter) wish.output = Output::scattered;
  if (wish.family != Family::partials) {
    wish.input = input_of(problem);
    wish.format = problem.scheme.format;
    wish.scale_format = problem.scheme.scale_format;
    if (problem.blocks.kind == BlockKind::group) wish.group = problem.scheme.block.columns;
    wish.flat = problem.x.rows == 1 && problem.x.num_rows == nullptr &&
                !formats::is_tiled(problem.scale_grid.layout) &&
                (problem.scheme.pow2 == Pow2::none || wish.scale_format != ScaleFormat::fp32);
  }
  const bool compiled = !wish.needs_fnuz() || facts.native_fp8 == Format::e4m3fnuz;
  return select(wish, compiled ? tuned_width(problem, wish.family) : 0, choices);
}

}  // namespace narrowcast::plan
