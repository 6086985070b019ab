#include "api/quantize_options.hpp"

#include <algorithm>
#include <span>

#include "api/geometry.hpp"
#include "api/message.hpp"

namespace narrowcast::api {
namespace {

using formats::BlockKind;

bool is_static(const QuantizeOptions& options) { return options.scale.present() || options.scale_value; }

Status check_combination(const Scheme& scheme, const QuantizeOptions& options) {
  const BlockKind kind = formats::kind_of(scheme.block);
  if (options.scale.present() && options.scale_value)
    return invalid("scale and scale_value are both given; give one");
  if (options.scale_value &&
      (kind != BlockKind::tensor || scheme.scale_format != ScaleFormat::fp32 || scheme.zero_point)) {
    return invalid(
        "a scale passed by value needs a per-tensor scheme with an fp32 scale and no zero point; pass a "
        "tensor");
  }
  if (is_static(options) && scheme.zero_point && !options.zero_point.present()) {
    return invalid("scale is given without zero_point; this scheme needs both");
  }
  if (is_static(options) && scheme.two_level() && !options.global_scale.present()) {
    return invalid("scale is given without global_scale; this scheme needs both");
  }
  if (!is_static(options) && options.zero_point.present())
    return invalid("zero_point is given without scale; give both or neither");
  if (!options.amax.present()) return {};
  if (is_static(options) || options.global_scale.present()) {
    return invalid("amax has no use beside a given ", is_static(options) ? "scale" : "global_scale",
                   "; leave one of them out");
  }
  if (scheme.zero_point) return invalid("zero_point cannot be combined with amax; leave one of them out");
  if (!scheme.two_level() && kind != BlockKind::tensor && kind != BlockKind::token) {
    return invalid("amax needs a per-tensor, per-token or two-level scheme, not block ", scheme.block,
                   "; pass scale instead");
  }
  return {};
}

Dims leading(const Dims& shape, int count) { return Dims(std::span(shape.begin(), count)); }
Dims trailing(const Dims& shape, int count) { return Dims(std::span(shape.end() - count, count)); }

// [..., N, K] without its N.
Dims row_for_each_matrix(const Dims& shape) {
  Dims result = leading(shape, std::max(shape.rank() - 1, 1));
  result.back() = shape.back();
  return result;
}

Status check_importance(const Dims& shape, const Scheme& scheme, const QuantizeOptions& options) {
  if (scheme.block.rows != 1) {
    return invalid("importance needs a scale for each row or group, not block ", scheme.block,
                   "; leave it out, or change the scheme");
  }
  if (is_static(options) || (options.amax.present() && !scheme.two_level()))
    return invalid("importance searches for the scales, so it takes no scale or amax; leave one of them out");
  const Dims& given = options.importance.shape;
  const Dims shared{shape.back()};
  if (given == shared || given == row_for_each_matrix(shape)) return {};
  if (shape.rank() < 3) return invalid("importance has shape ", given, "; it must have shape ", shared);
  return invalid("importance has shape ", given, "; it must have shape ", shared, " or ",
                 row_for_each_matrix(shape));
}

// A scale that spans rows would also serve those that the output already holds.
Status check_rows(const Dims& shape, const QuantizedView& q, const Dims& slots,
                  const QuantizeOptions& options) {
  const Block block = q.scheme.block;
  if (block == Block::tile()) return invalid("rows cannot split the tiles of block ", block, "; use groups");
  if ((block == Block::tensor()) != is_static(options)) {
    return invalid(is_static(options) ? "with rows, only a per-tensor scale can be static; leave scale out"
                                      : "with rows, a per-tensor scale must be static; pass scale=out.scale");
  }
  if (q.scheme.two_level() && !options.global_scale.present())
    return invalid("with rows, a global scale must be static; pass global_scale=out.global_scale");
  if (!slots.valid() || slots.rank() == 0 || slots.rank() >= shape.rank() ||
      slots != leading(shape, slots.rank())) {
    return invalid("rows has shape ", slots, ", and x ", shape,
                   "; rows must have the first sizes of x, and not its last");
  }
  NC_RETURN_IF_ERROR(validate(q.shape, q.scheme));
  const Dims each = trailing(shape, shape.rank() - slots.rank());
  if (q.shape.rank() <= each.rank() || trailing(q.shape, each.rank()) != each)
    return invalid("out has shape ", q.shape, "; it must have the sizes of its slots, and then ", each);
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

void take_importance(Arguments& arguments, const Dims& shape, const TensorView& importance,
                     problem::Quantize& problem) {
  const auto matrix_rows = importance.shape.rank() == 1 ? problem.x.rows : shape[shape.rank() - 2];
  problem.importance = {
      arguments.float_array("importance", importance,
                            {.shape = importance.shape, .strides = contiguous_strides(importance.shape)},
                            Access::read),
      formats::IndexDivisor(matrix_rows)};
}

void take_slots(Arguments& arguments, const QuantizedView& q, const RowSlots& slots,
                problem::Quantize& problem) {
  const int64_t count = element_count(slots.shape);
  arguments.integers("rows", slots.data, count, slots.bytes_each);
  const Geometry out(q.shape, q.scheme);
  const auto rows_per_slot =
      static_cast<uint32_t>(std::max<int64_t>(problem.x.rows / std::max<int64_t>(count, 1), 1));
  problem.scale_grid = out.scale_grid;
  problem.scatter.slots = static_cast<const std::byte*>(slots.data);
  problem.scatter.slot_bytes = slots.bytes_each;
  problem.scatter.slot_count = out.rows / rows_per_slot;
  problem.scatter.rows_per_slot = formats::IndexDivisor(rows_per_slot);
}

}  // namespace

Status check_fusable(const Scheme& scheme, const QuantizeOptions& options) {
  if (options.amax.present() || options.channel_scale.present())
    return invalid("amax and channel_scale belong to quantize; leave them out");
  if (options.importance.present() || options.rows)
    return invalid("importance and rows belong to quantize; leave them out");
  if (scheme.block.rows != 1 && !is_static(options)) {
    return invalid("a scale for block ", scheme.block,
                   " spans rows, which a fused operation cannot measure; pass scale, or use a per-token or "
                   "per-group scheme");
  }
  if (scheme.two_level() && !options.global_scale.present())
    return invalid("a global scale spans rows, which a fused operation cannot measure; pass global_scale");
  return {};
}

Status check_options(const Dims& shape, const QuantizedView& q, const QuantizeOptions& options) {
  NC_RETURN_IF_ERROR(check_combination(q.scheme, options));
  if (options.importance.present()) NC_RETURN_IF_ERROR(check_importance(shape, q.scheme, options));
  if (options.rows) {
    NC_RETURN_IF_ERROR(check_rows(shape, q, options.rows->shape, options));
  } else if (q.shape != shape) {
    return invalid("out has shape ", q.shape, "; it must have the shape of the values, ", shape);
  }
  if (q.offset.present()) return invalid("out has an offset, which quantize does not write; leave it out");
  return {};
}

void take_options(Arguments& arguments, const Dims& shape, const QuantizedView& q,
                  const QuantizeOptions& options, problem::Quantize& problem) {
  const QuantizedLayout layout = quantized_layout(q.shape, q.scheme);
  const PartNames& names = kOutputNames;
  problem.codes = options.rows ? arguments.pages(names.data, q.data, layout.data, problem.scatter.codes)
                               : arguments.rows(names.data, q.data, layout.data, Access::write);
  take_scale_part(arguments, "scale", options.scale, names.scale, q.scale, layout.scale, problem.given.scale,
                  problem.out.scale);
  take_scale_part(arguments, "zero_point", options.zero_point, names.zero_point, q.zero_point,
                  layout.zero_point, problem.given.zero_point, problem.out.zero_point);
  take_scale_part(arguments, "global_scale", options.global_scale, names.global_scale, q.global_scale,
                  layout.global_scale, problem.given.global_scale, problem.out.global_scale);
  if (options.rows) take_slots(arguments, q, *options.rows, problem);
  if (options.importance.present()) take_importance(arguments, shape, options.importance, problem);
  problem.scale_value = options.scale_value;
  if (options.amax.present()) {
    const Block block = q.scheme.two_level() ? Block::tensor() : q.scheme.block;
    problem.amax =
        arguments.float_array("amax", options.amax, scale_layout(shape, {.block = block}), Access::read);
  }
  if (options.channel_scale.present()) {
    problem.x.channel_scale = arguments.float_array("channel_scale", options.channel_scale,
                                                    {.shape = {shape.back()}, .strides = {1}}, Access::read);
  }
  if (options.num_rows.present()) {
    const problem::Array count =
        arguments.array("num_rows", options.num_rows, {DType::int32, {1}, {1}}, Access::read);
    problem.x.num_rows = reinterpret_cast<const int32_t*>(count.data);
  }
}

}  // namespace narrowcast::api
