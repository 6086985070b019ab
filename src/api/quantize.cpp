// quantize, its fused forms, and the two operations that are halves of it: amax and cast.
#include <algorithm>

#include "api/activation.hpp"
#include "api/arguments.hpp"
#include "api/dispatch.hpp"
#include "api/geometry.hpp"
#include "api/message.hpp"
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
using formats::BlockKind;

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

Status check_fusable(const Scheme& scheme, const QuantizeOptions& options) {
  if (options.amax.present() || options.channel_scale.present())
    return invalid("amax and channel_scale belong to quantize; leave them out");
  if (scheme.block.rows != 1 && !options.scale.present() && !options.scale_value) {
    return invalid("a scale for block ", scheme.block,
                   " spans rows, which a fused operation cannot measure; pass scale, or use a per-token or "
                   "per-group scheme");
  }
  if (scheme.two_level() && !options.global_scale.present())
    return invalid("a global scale spans rows, which a fused operation cannot measure; pass global_scale");
  return {};
}

Status check_combination(const Scheme& scheme, const QuantizeOptions& options) {
  const BlockKind kind = formats::kind_of(scheme.block);
  const bool is_static = options.scale.present() || options.scale_value;
  if (options.scale.present() && options.scale_value)
    return invalid("scale and scale_value are both given; give one");
  if (options.scale_value &&
      (kind != BlockKind::tensor || scheme.scale_format != ScaleFormat::fp32 || scheme.zero_point)) {
    return invalid(
        "a scale passed by value needs a per-tensor scheme with an fp32 scale and no zero point; pass a "
        "tensor");
  }
  if (is_static && scheme.zero_point && !options.zero_point.present()) {
    return invalid("scale is given without zero_point; this scheme needs both");
  }
  if (is_static && scheme.two_level() && !options.global_scale.present()) {
    return invalid("scale is given without global_scale; this scheme needs both");
  }
  if (!is_static && options.zero_point.present())
    return invalid("zero_point is given without scale; give both or neither");
  if (!options.amax.present()) return {};
  if (is_static || options.global_scale.present()) {
    return invalid("amax has no use beside a given ", is_static ? "scale" : "global_scale",
                   "; leave one of them out");
  }
  if (scheme.zero_point) return invalid("zero_point cannot be combined with amax; leave one of them out");
  if (!scheme.two_level() && kind != BlockKind::tensor && kind != BlockKind::token) {
    return invalid("amax needs a per-tensor, per-token or two-level scheme, not block ", scheme.block,
                   "; pass scale instead");
  }
  return {};
}

// One output, and the static value that is copied to it. Where they are the same view nothing is written.
void take_scale_part(Arguments& arguments, std::string_view given_name, const TensorView& given,
                     std::string_view out_name, const TensorView& out, const TensorLayout& layout,
                     problem::Array& given_array, problem::Array& out_array) {
  if (given.present()) given_array = arguments.array(given_name, given, layout, Access::read);
  const bool in_place = given.present() && given.data == out.data;
  out_array = arguments.array(out_name, out, layout, in_place ? Access::read : Access::write);
  if (in_place) out_array.data = nullptr;
}

void take_options(Arguments& arguments, const QuantizedView& q, const QuantizeOptions& options,
                  problem::Quantize& problem) {
  problem.scale_value = options.scale_value;
  if (options.amax.present()) {
    const Block block = q.scheme.two_level() ? Block::tensor() : q.scheme.block;
    problem.amax = arguments.float_array("amax", options.amax, api::scale_layout(q.shape, {.block = block}),
                                         Access::read);
  }
  if (options.channel_scale.present()) {
    problem.x.channel_scale = arguments.float_array(
        "channel_scale", options.channel_scale, {.shape = {q.shape.back()}, .strides = {1}}, Access::read);
  }
  if (options.num_rows.present()) {
    const problem::Array count =
        arguments.array("num_rows", options.num_rows, {DType::int32, {1}, {1}}, Access::read);
    problem.x.num_rows = reinterpret_cast<const int32_t*>(count.data);
  }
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
  NC_RETURN_IF_ERROR(check_combination(q.scheme, options));
  if (q.shape != x.shape)
    return invalid("out has shape ", q.shape, "; it must have the shape of the values, ", x.shape);
  if (q.offset.present()) return invalid("out has an offset, which quantize does not write; leave it out");

  const QuantizedLayout layout = quantized_layout(x.shape, q.scheme);
  problem::Quantize problem = problem_of(x.shape, q.scheme);
  const api::PartNames& names = api::kOutputNames;
  Arguments arguments;
  take_input(arguments, x, problem.x);
  problem.codes = arguments.rows(names.data, q.data, layout.data, Access::write);
  take_scale_part(arguments, "scale", options.scale, names.scale, q.scale, layout.scale, problem.given.scale,
                  problem.out.scale);
  take_scale_part(arguments, "zero_point", options.zero_point, names.zero_point, q.zero_point,
                  layout.zero_point, problem.given.zero_point, problem.out.zero_point);
  take_scale_part(arguments, "global_scale", options.global_scale, names.global_scale, q.global_scale,
                  layout.global_scale, problem.given.global_scale, problem.out.global_scale);
  take_options(arguments, q, options, problem);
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
  return quantize_any(context, x, q, options);
}

Status quantize(const Context& context, const QuantizedView& x, const QuantizedView& q,
                const QuantizeOptions& options) {
  return quantize_any(context, x, q, options);
}

Status rms_norm_quantize(const Context& context, const TensorView& x, const TensorView& weight,
                         const QuantizedView& q, const RmsNormOptions& norm, const QuantizeOptions& options) {
  NC_RETURN_IF_ERROR(check_fusable(q.scheme, options));
  return quantize_any(context, Normalized{x, weight, norm}, q, options);
}

Status gated_quantize(const Context& context, const TensorView& x, const QuantizedView& q,
                      const GateOptions& gate, const QuantizeOptions& options) {
  NC_RETURN_IF_ERROR(validate(x.shape, Scheme{}));
  if (x.shape.back() % 2 != 0)
    return invalid("x has shape ", x.shape,
                   "; its last size must be even, to hold a gate and an up projection");
  NC_RETURN_IF_ERROR(check_fusable(q.scheme, options));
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
