// route, sort_by_expert and combine.
#include "api/routing.hpp"

#include <algorithm>
#include <cmath>

#include "api/dispatch.hpp"
#include "api/message.hpp"

namespace narrowcast {
namespace {

using api::Access;
using api::Arguments;
using api::invalid;

int32_t* integers(Arguments& arguments, std::string_view name, const TensorView& view, const Dims& shape,
                  Access access) {
  const TensorLayout expected{DType::int32, shape, contiguous_strides(shape)};
  return reinterpret_cast<int32_t*>(arguments.array(name, view, expected, access).data);
}

// `axes` is as in "[T, k]".
Status check_rank(std::string_view name, const TensorView& view, int rank, std::string_view axes) {
  if (view.shape.rank() != rank) return invalid(name, " has shape ", view.shape, "; it must be ", axes);
  return validate(view.shape, Scheme{});
}

Status check_choice(int64_t experts, int64_t k, const RouteOptions& options) {
  if (experts < 1 || experts > kMaxRoutedExperts)
    return invalid("there are logits for ", experts, " experts; route takes from 1 to ", kMaxRoutedExperts);
  if (options.groups < 1 || options.groups > kMaxExpertGroups || experts % options.groups != 0) {
    return invalid("groups is ", options.groups, "; it must divide the ", experts,
                   " experts, and be at most ", kMaxExpertGroups);
  }
  if (options.top_groups < 1 || options.top_groups > options.groups)
    return invalid("top_groups is ", options.top_groups, "; it must be from 1 to groups, ", options.groups);
  const int64_t eligible = experts / options.groups * options.top_groups;
  if (k > eligible) return invalid("k is ", k, ", and there are only ", eligible, " experts to choose from");
  if (options.score != RouterScore::softmax && options.score != RouterScore::sigmoid)
    return invalid("the score is none of RouterScore's values");
  return std::isfinite(options.scale) ? Status() : invalid("scale is ", options.scale, "; it must be finite");
}

}  // namespace

problem::Segments api::segments(Arguments& arguments, const SegmentsView& view, const SegmentSizes& sizes) {
  problem::Segments result{
      .starts = integers(arguments, "segments.starts", view.starts, {sizes.experts}, Access::read),
      .counts = integers(arguments, "segments.counts", view.counts, {sizes.experts}, Access::read),
      .input_rows = static_cast<uint32_t>(sizes.input_rows)};
  if (view.sources.present())
    result.sources = integers(arguments, "segments.sources", view.sources, {sizes.rows}, Access::read);
  if (sizes.input_rows == 0 && sizes.rows > 0)
    arguments.fail(invalid("a has no rows, and segments.sources names ", sizes.rows));
  if (view.fill >= 0 && view.fill <= 1) {
    result.expected_rows = static_cast<uint32_t>(std::ceil(static_cast<double>(sizes.rows) * view.fill));
  } else {
    arguments.fail(invalid("segments.fill is ", view.fill, "; it must be from 0 to 1"));
  }
  return result;
}

Status api::validate(const ExpertIds& ids) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  if (std::min(ids.tokens, ids.k) >= 0 && std::max(ids.tokens, ids.k) < kLimit && ids.tokens * ids.k < kLimit)
    return {};
  return invalid("ids has shape ", Dims{ids.tokens, ids.k}, "; it must have from 0 to 2^30 - 1 elements");
}

Status api::sort_problem(const ExpertIds& ids, const SegmentsView& out, const TensorView& expert_map,
                         problem::Sort& problem) {
  NC_RETURN_IF_ERROR(validate(ids));
  NC_RETURN_IF_ERROR(check_rank("segments.starts", out.starts, 1, "[E]"));
  if (expert_map.present()) NC_RETURN_IF_ERROR(check_rank("expert_map", expert_map, 1, "[all experts]"));
  const int64_t slots = ids.tokens * ids.k;
  const auto experts = static_cast<uint32_t>(out.starts.shape[0]);
  Arguments arguments;
  problem::Routing routing{
      .id_bytes = ids.bytes_each == 8 ? 8U : 4U, .id_limit = experts, .experts = experts};
  const Dims id_bytes{slots * routing.id_bytes};
  routing.ids = arguments
                    .array("ids", TensorView::contiguous(ids.data, DType::uint8, id_bytes),
                           {DType::uint8, id_bytes, {1}}, Access::read)
                    .data;
  if (reinterpret_cast<uintptr_t>(ids.data) % routing.id_bytes != 0)
    arguments.fail(invalid("ids is misaligned; its address must be a multiple of ", routing.id_bytes));
  if (expert_map.present()) {
    routing.expert_map = integers(arguments, "expert_map", expert_map, expert_map.shape, Access::read);
    routing.id_limit = expert_map.shape[0];
  }
  problem = {.routing = routing,
             .slots = static_cast<uint32_t>(slots),
             .k = static_cast<uint32_t>(ids.k),
             .starts = integers(arguments, "segments.starts", out.starts, {experts}, Access::write),
             .counts = integers(arguments, "segments.counts", out.counts, {experts}, Access::write),
             .sources = integers(arguments, "segments.sources", out.sources, {slots}, Access::write),
             .slot_rows = integers(arguments, "segments.slot_rows", out.slot_rows, {ids.tokens, ids.k},
                                   Access::write)};
  return arguments.finish();
}

Status api::combine_problem(const TensorView& rows, const SegmentsView& segments, const TensorView& weights,
                            const TensorView& out, problem::Combine& problem) {
  if (!segments.slot_rows.present())
    return invalid("the segments do not say which row each slot has; use those of sort_by_expert");
  NC_RETURN_IF_ERROR(check_rank("rows", rows, 2, "[R, H]"));
  NC_RETURN_IF_ERROR(check_rank("segments.slot_rows", segments.slot_rows, 2, "[T, k]"));
  const Dims& slots = segments.slot_rows.shape;
  NC_RETURN_IF_ERROR(validate(ExpertIds(static_cast<const int32_t*>(nullptr), slots[0], slots[1])));
  const Dims out_shape{slots[0], rows.shape[1]};
  NC_RETURN_IF_ERROR(narrowcast::validate(out_shape, Scheme{}));
  if (segments.sources.present() && segments.sources.shape != Dims{rows.shape[0]})
    return invalid("rows has shape ", rows.shape, ", and segments.sources ", segments.sources.shape,
                   "; both must have R rows");
  Arguments arguments;
  problem = {
      .slots = {.rows = integers(arguments, "segments.slot_rows", segments.slot_rows, slots, Access::read),
                .tokens = static_cast<uint32_t>(slots[0]),
                .k = static_cast<uint32_t>(slots[1]),
                .limit = static_cast<uint32_t>(rows.shape[0])},
      .rows = arguments.float_rows("rows", rows, rows.shape, Access::read),
      .weights = arguments.float_rows("weights", weights, slots, Access::read),
      .out = arguments.float_rows("out", out, out_shape, Access::write),
      .columns = static_cast<uint32_t>(out_shape[1]),
      .rows_dtype = rows.dtype,
      .weights_dtype = weights.dtype,
      .out_dtype = out.dtype};
  return arguments.finish();
}

Status route(const Context& context, const TensorView& logits, const TensorView& ids,
             const TensorView& weights, const RouteOptions& options) {
  NC_RETURN_IF_ERROR(check_rank("logits", logits, 2, "[T, E]"));
  NC_RETURN_IF_ERROR(check_rank("ids", ids, 2, "[T, k]"));
  const int64_t experts = logits.shape[1];
  const Dims slots{logits.shape[0], ids.shape[1]};
  NC_RETURN_IF_ERROR(check_choice(experts, slots[1], options));
  Arguments arguments;
  problem::Route problem{.logits = arguments.float_rows("logits", logits, logits.shape, Access::read),
                         .ids = arguments.rows("ids", ids, {DType::int32, slots}, Access::write),
                         .weights = arguments.rows("weights", weights, {DType::fp32, slots}, Access::write),
                         .tokens = static_cast<uint32_t>(slots[0]),
                         .experts = static_cast<uint32_t>(experts),
                         .k = static_cast<uint32_t>(slots[1]),
                         .groups = static_cast<uint32_t>(options.groups),
                         .top_groups = static_cast<uint32_t>(options.top_groups),
                         .scale = options.scale,
                         .dtype = logits.dtype,
                         .score = options.score,
                         .renormalize = options.renormalize};
  if (options.bias.present())
    problem.bias =
        arguments.float_array("bias", options.bias, {.shape = {experts}, .strides = {1}}, Access::read);
  NC_RETURN_IF_ERROR(arguments.finish());
  return api::dispatch(context, problem);
}

Status sort_by_expert(const Context& context, const ExpertIds& ids, const SegmentsView& out,
                      const TensorView& expert_map) {
  problem::Sort problem;
  NC_RETURN_IF_ERROR(api::sort_problem(ids, out, expert_map, problem));
  return api::dispatch(context, problem);
}

Status combine(const Context& context, const TensorView& rows, const SegmentsView& segments,
               const TensorView& weights, const TensorView& out) {
  problem::Combine problem;
  NC_RETURN_IF_ERROR(api::combine_problem(rows, segments, weights, out, problem));
  return api::dispatch(context, problem);
}

}  // namespace narrowcast
