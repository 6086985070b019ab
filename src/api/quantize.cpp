// quantize, its fused forms, and the two operations that are halves of it: amax and cast.
#include <algorithm>

#include "api/activation.hpp"
#include "api/arguments.hpp"
#include "api/dispatch.hpp"
#include "api/geometry.hpp"
#include "api/message.hpp"
#include "api/quantize_options.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/operations.hpp"
#include "narrowcast/plan/plan.hpp"
#include "narrowcast/problem/quantize.hpp"

namespace narrowcast {
namespace {

using api::Access;
using api::Arguments;
using api::invalid;

problem::Quantize problem_of(const Dims& shape, const Scheme& scheme) {
  const api::Geometry geometry(shape, scheme);
  return {.scheme = scheme,
          .x = {.rows = geometry.rows, .columns = geometry.columns},
          .blocks = geometry.blocks,
          .scale_grid = geometry.scale_grid};
}

void take_input(Arguments& arguments, const TensorView& x, problem::Source& source) {
  source.values = arguments.float_rows("x", x, x.shape, Access::read);
  source.dtype = x.dtype;
}

// A matrix that `is_transposed`.
struct Transposed {
  const TensorView& x;
  Dims shape = x.shape;
};

void take_input(Arguments& arguments, const Transposed& input, problem::Source& source) {
  take_input(arguments, api::transposed(input.x), source);
  source.transposed = true;
}

void take_input(Arguments& arguments, const QuantizedView& x, problem::Source& source) {
  if (!formats::is_fp8(x.scheme.format) || x.scheme.block != Block::tensor() || x.offset.present()) {
    return arguments.fail(
        invalid("x is ", x.scheme.format, " in blocks of ", x.scheme.block,
                "; a quantized input must be FP8 with one scale and no offset, so dequantize it first"));
  }
  arguments.fail(validate(x.scheme));
  const QuantizedLayout layout = quantized_layout(x.shape, x.scheme);
  constexpr api::PartNames kNames{"x.data", "x.scale", "x.zero_point", "x.global_scale", "x.offset"};
  source.values = arguments.rows(kNames.data, x.data, layout.data, Access::read);
  source.dtype = x.data.dtype;
  const problem::Scales scales = arguments.scales(kNames, x, layout, Access::read);
  source.scale = scales.scale;
  source.global_scale = scales.global_scale;
}

// The inputs of the fused operations. `shape` is y's.
struct Normalized {
  const TensorView& x;
  const TensorView& weight;
  const RmsNormOptions& options;
  Dims shape = x.shape;
};

struct Gated {
  const TensorView& x;
  const GateOptions& options;
  Dims shape;
};

void take_y(Arguments& arguments, const TensorView& y, const Dims& shape, problem::Source& source) {
  source.keeps_y = y.present();
  if (y.present()) source.y = arguments.rows("y_out", y, {source.dtype, shape}, Access::write);
}

void take_input(Arguments& arguments, const Normalized& input, problem::Source& source) {
  const RmsNormOptions& options = input.options;
  take_input(arguments, input.x, source);
  if (!(options.eps >= 0)) arguments.fail(invalid("eps is ", options.eps, "; it must be 0 or more"));
  if (input.weight.dtype != DType::fp32 && input.weight.dtype != source.dtype)
    arguments.fail(
        invalid("weight is ", input.weight.dtype, "; it must be fp32 or the type of x, ", source.dtype));
  source.prologue = problem::Prologue::norm;
  source.weight = arguments.float_array("weight", input.weight, {.shape = {source.columns}, .strides = {1}},
                                        Access::read);
  source.weight_offset =
      options.weight_offset == 0 ? -0.0F : options.weight_offset;  // which changes no weight
  source.eps = options.eps;
  source.columns_reciprocal = 1.0F / static_cast<float>(std::max(source.columns, 1U));
  source.adds_residual = options.residual.present();
  if (source.adds_residual)
    source.residual =
        arguments.rows("residual", options.residual, {source.dtype, input.shape}, Access::write);
  take_y(arguments, options.y_out, input.shape, source);
}

void take_input(Arguments& arguments, const Gated& input, problem::Source& source) {
  take_input(arguments, input.x, source);
  arguments.fail(api::check_activation(input.options.activation, input.options.swiglu, true));
  source.prologue = problem::Prologue::gate;
  source.activation = input.options.activation;
  source.swiglu = input.options.swiglu;
  take_y(arguments, input.options.y_out, input.shape, source);
}

Status run(const Context& context, Arguments& arguments, const problem::Quantize& problem, size_t workspace) {
  if (context.device.is_gpu()) arguments.workspace(context.workspace, workspace);
  NC_RETURN_IF_ERROR(arguments.finish());
  return api::dispatch(context, problem);
}

template <class Input>
Status quantize_any(const Context& context, const Input& x, const QuantizedView& q,
                    const QuantizeOptions& options) {
  NC_RETURN_IF_ERROR(validate(x.shape, q.scheme));
  NC_RETURN_IF_ERROR(api::check_options(x.shape, q, options));
  problem::Quantize problem = problem_of(x.shape, q.scheme);
  Arguments arguments;
  take_input(arguments, x, problem.x);
  api::take_options(arguments, x.shape, q, options, problem);
  return run(context, arguments, problem, quantize_workspace_size(q.data, q.scheme, options));
}

}  // namespace

size_t quantize_workspace_size(const TensorView& /*x*/, const Scheme& scheme) {
  return scheme.block == Block::tensor() || scheme.two_level() ? plan::kPartialsBytes : 0;
}

size_t quantize_workspace_size(const TensorView& x, const Scheme& scheme, const QuantizeOptions& options) {
  const bool given = options.scale.present() || options.scale_value || options.amax.present() ||
                     (options.global_scale.present() && scheme.block != Block::tensor());
  return given ? 0 : quantize_workspace_size(x, scheme);
}

size_t amax_workspace_size(const TensorView& x, Block block) {
  return quantize_workspace_size(x, {.block = block});
}

Status quantize(const Context& context, const TensorView& x, const QuantizedView& q,
                const QuantizeOptions& options) {
  if (x.shape.rank() == 2 && api::is_transposed(x)) return quantize_any(context, Transposed{x}, q, options);
  return quantize_any(context, x, q, options);
}

Status quantize(const Context& context, const QuantizedView& x, const QuantizedView& q,
                const QuantizeOptions& options) {
  return quantize_any(context, x, q, options);
}

Status rms_norm_quantize(const Context& context, const TensorView& x, const TensorView& weight,
                         const QuantizedView& q, const RmsNormOptions& norm, const QuantizeOptions& options) {
  NC_RETURN_IF_ERROR(api::check_fusable(q.scheme, options));
  return quantize_any(context, Normalized{x, weight, norm}, q, options);
}

Status gated_quantize(const Context& context, const TensorView& x, const QuantizedView& q,
                      const GateOptions& gate, const QuantizeOptions& options) {
  NC_RETURN_IF_ERROR(validate(x.shape, Scheme{}));
  if (x.shape.back() % 2 != 0)
    return invalid("x has shape ", x.shape,
                   "; its last size must be even, to hold a gate and an up projection");
  NC_RETURN_IF_ERROR(api::check_fusable(q.scheme, options));
  Dims shape = x.shape;
  shape.back() /= 2;
  return quantize_any(context, Gated{x, gate, shape}, q, options);
}

Status amax(const Context& context, const TensorView& x, Block block, const TensorView& out) {
  const Scheme scheme{.block = block};
  NC_RETURN_IF_ERROR(validate(x.shape, scheme));
  problem::Quantize problem = problem_of(x.shape, scheme);
  problem.amax_only = true;
  Arguments arguments;
  take_input(arguments, x, problem.x);
  problem.out.scale = arguments.array("out", out, api::scale_layout(x.shape, scheme), Access::write);
  return run(context, arguments, problem, amax_workspace_size(x, block));
}

Status cast(const Context& context, const TensorView& x, Format format, const TensorView& out,
            const CastOptions& options) {
  const Scheme scheme{.format = format};
  NC_RETURN_IF_ERROR(validate(x.shape, scheme));
  if (!options.saturate && !formats::has_nan(format)) {
    return invalid("saturate is off, but ", format, " has no infinity or NaN to overflow to; leave it on");
  }
  problem::Quantize problem = problem_of(x.shape, scheme);
  problem.scale_value = 1;
  problem.saturate = options.saturate;
  Arguments arguments;
  take_input(arguments, x, problem.x);
  problem.codes = arguments.rows("out", out, api::code_layout(x.shape, format), Access::write);
  return run(context, arguments, problem, 0);
}

}  // namespace narrowcast
