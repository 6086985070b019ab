// dequantize, with_layout and to_fnuz.
#include <algorithm>

#include "api/arguments.hpp"
#include "api/dispatch.hpp"
#include "api/geometry.hpp"
#include "api/message.hpp"
#include "narrowcast/operations.hpp"
#include "narrowcast/problem/quantize.hpp"

namespace narrowcast {
namespace {

using api::Access;
using api::Arguments;
using api::invalid;
using api::kInputNames;
using api::kOutputNames;

// Moves all that goes with the codes from one quantized tensor to another.
class ScaleMover {
 public:
  ScaleMover(Arguments& arguments, const QuantizedView& from, const QuantizedView& to)
      : from_grid_(api::Geometry(from.shape, from.scheme).scale_grid),
        to_grid_(api::Geometry(to.shape, to.scheme).scale_grid) {
    if (from.offset.dtype != to.offset.dtype) {
      arguments.fail(
          invalid("out.offset is ", to.offset.dtype, "; it must be ", from.offset.dtype, ", as q.offset is"));
    }
    const QuantizedLayout from_layout = quantized_layout(from.shape, from.scheme);
    const QuantizedLayout to_layout = quantized_layout(to.shape, to.scheme);
    from_ = arguments.scales(kInputNames, from, from_layout, Access::read);
    to_.scale = arguments.array(kOutputNames.scale, to.scale, to_layout.scale, Access::write);
    to_.zero_point =
        arguments.array(kOutputNames.zero_point, to.zero_point, to_layout.zero_point, Access::write);
    from_offset_ = arguments.offset(kInputNames, from, from_layout, Access::read);
    to_offset_ = arguments.offset(kOutputNames, to, to_layout, Access::write);
  }

  const problem::Array& global_scale() const { return from_.global_scale; }

  Status run(const Context& context, bool double_scales) const {
    NC_RETURN_IF_ERROR(copy(context, from_.scale, to_.scale, double_scales));
    if (from_.zero_point) NC_RETURN_IF_ERROR(copy(context, from_.zero_point, to_.zero_point, false));
    return from_offset_ ? copy(context, from_offset_, to_offset_, false) : Status();
  }

 private:
  Status copy(const Context& context, problem::Array from, problem::Array to, bool doubled) const {
    return api::dispatch(context, problem::CopyScales{from, to, from_grid_, to_grid_, doubled});
  }

  formats::ScaleGrid from_grid_;
  formats::ScaleGrid to_grid_;
  problem::Scales from_;
  problem::Scales to_;
  problem::Array from_offset_;
  problem::Array to_offset_;
};

Status validate_pair(const QuantizedView& from, const QuantizedView& to) {
  NC_RETURN_IF_ERROR(validate(from.shape, from.scheme));
  if (to.shape != from.shape)
    return invalid("out has shape ", to.shape, "; it must have the shape of q, ", from.shape);
  return validate(to.scheme);
}

}  // namespace

Status dequantize(const Context& context, const QuantizedView& q, const TensorView& out) {
  NC_RETURN_IF_ERROR(validate(q.shape, q.scheme));
  const QuantizedLayout layout = quantized_layout(q.shape, q.scheme);
  const api::Geometry geometry(q.shape, q.scheme);
  Arguments arguments;
  const problem::Dequantize problem{
      .codes = arguments.rows(kInputNames.data, q.data, layout.data, Access::read),
      .out = arguments.float_rows("out", out, q.shape, Access::write),
      .rows = geometry.rows,
      .columns = geometry.columns,
      .format = q.scheme.format,
      .dtype = out.dtype,
      .blocks = geometry.blocks,
      .scale_grid = geometry.scale_grid,
      .scales = arguments.scales(kInputNames, q, layout, Access::read),
      .offset = arguments.offset(kInputNames, q, layout, Access::read),
  };
  NC_RETURN_IF_ERROR(arguments.finish());
  return api::dispatch(context, problem);
}

Status with_layout(const Context& context, const QuantizedView& from, const QuantizedView& to) {
  NC_RETURN_IF_ERROR(validate_pair(from, to));
  Scheme expected = from.scheme;
  expected.scale_layout = to.scheme.scale_layout;
  if (to.scheme != expected)
    return invalid("out's scheme differs from q's in more than scale_layout; change only that");
  Arguments arguments;
  const ScaleMover mover(arguments, from, to);
  NC_RETURN_IF_ERROR(arguments.finish());
  return mover.run(context, false);
}

Scheme fnuz_scheme(const Scheme& scheme) {
  Scheme result = scheme;
  result.format = Format::e4m3fnuz;
  if (scheme.code_max) result.code_max = std::max(*scheme.code_max / 2, 2.0F);
  return result;
}

Status to_fnuz(const Context& context, const QuantizedView& from, const QuantizedView& to) {
  if (from.scheme.format != Format::e4m3) return invalid("q is ", from.scheme.format, "; to_fnuz takes e4m3");
  NC_RETURN_IF_ERROR(validate_pair(from, to));
  if (to.scheme != fnuz_scheme(from.scheme))
    return invalid("out has another scheme; it must be fnuz_scheme(q.scheme)");
  if (from.offset.present())
    return invalid("q has an offset, which to_fnuz cannot halve exactly; dequantize it instead");

  const api::Geometry geometry(from.shape, from.scheme);
  const QuantizedLayout layout = quantized_layout(to.shape, to.scheme);
  Arguments arguments;
  const problem::FnuzCodes codes{
      arguments.rows(kInputNames.data, from.data, api::code_layout(from.shape, Format::e4m3), Access::read),
      arguments.rows(kOutputNames.data, to.data, layout.data, Access::write), geometry.rows,
      geometry.columns};
  const ScaleMover mover(arguments, from, to);
  const problem::Array global_scale =
      arguments.array(kOutputNames.global_scale, to.global_scale, layout.global_scale, Access::write);
  NC_RETURN_IF_ERROR(arguments.finish());

  NC_RETURN_IF_ERROR(api::dispatch(context, codes));
  // e4m3 scales use their whole range, so with two levels it is the global scale that doubles.
  NC_RETURN_IF_ERROR(mover.run(context, !global_scale));
  if (!global_scale) return {};
  return api::dispatch(
      context, problem::CopyScales{.from = mover.global_scale(), .to = global_scale, .doubled = true});
}

}  // namespace narrowcast
