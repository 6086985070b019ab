// A whole layer: sort, quantize, multiply, quantize, multiply and combine, all in one workspace.
#include "narrowcast/experts.hpp"

#include <algorithm>

#include "api/dispatch.hpp"
#include "api/geometry.hpp"
#include "api/linear_problem.hpp"
#include "api/message.hpp"
#include "api/operand.hpp"
#include "api/routing.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/operations.hpp"

namespace narrowcast {
namespace {

using api::invalid;

// Hands out aligned parts of a workspace. With no workspace it only adds up their sizes.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  explicit Arena(std::byte* memory)
      : memory_(memory),
        used_(memory == nullptr ? kAlignment : -reinterpret_cast<uintptr_t>(memory) % kAlignment) {}

  size_t used() const { return used_; }

  std::byte* take(size_t bytes) {
    std::byte* part = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += formats::round_up(static_cast<int64_t>(bytes), kAlignment);
    return part;
  }

  TensorView take(const TensorLayout& layout) { return layout.view(take(layout.bytes())); }
  TensorView integers(const Dims& shape) { return take({DType::int32, shape, contiguous_strides(shape)}); }

 private:
  std::byte* memory_;
  size_t used_;
};

// The tuned kernels want every row to start at a multiple of 16 bytes.
TensorLayout aligned_rows(DType dtype, int64_t rows, int64_t columns) {
  return {dtype, {rows, columns}, {formats::round_up(std::max<int64_t>(columns, 1), 16), 1}};
}

bool has_scale_for_each_expert(const ExpertInput& input) { return api::element_count(input.scale.shape) > 1; }

// Scales that would span tokens become one for each row.
Scheme scheme_in_layer(Scheme scheme, bool scale_for_each_expert) {
  scheme.scale_layout = ScaleLayout::row_major;
  if (scheme.block == Block::tile()) scheme.block.rows = 1;
  if (scale_for_each_expert) scheme.block = Block::token();
  return scheme;
}

// Absent for a weight-only product.
std::optional<QuantizedView> take_quantized(Arena& arena, const ExpertInput& input, const Dims& shape) {
  if (!input.scheme) return std::nullopt;
  const QuantizedLayout layout =
      quantized_layout(shape, scheme_in_layer(*input.scheme, has_scale_for_each_expert(input)));
  if (layout.data.dtype == DType::none) return layout.view({});
  return QuantizedView{layout.scheme, shape,
                       arena.take(aligned_rows(layout.data.dtype, shape[0], layout.data.shape[1])),
                       arena.take(layout.scale), arena.take(layout.zero_point)};
}

// What lies in the workspace. docs/experts.md states its size.
struct Intermediates {
  SegmentsView segments;
  TensorView live_rows;
  std::optional<QuantizedView> input;       // [T, H]; or [R, H], where each expert has its own scale
  std::optional<QuantizedView> down_input;  // [R, I]
  TensorView hidden;                        // [R, I]
  TensorView rows;                          // [R, H]

  Intermediates(Arena& arena, const TensorView& x, const ExpertIds& ids, const ExpertLayer& layer) {
    const Dims& up = layer.w_up.view.shape;
    const int64_t slots = ids.tokens * ids.k;
    segments = {arena.integers({up[0]}), arena.integers({up[0]}), arena.integers({slots}),
                arena.integers({ids.tokens, ids.k})};
    // Each id is about as likely, and the map keeps only some.
    if (layer.expert_map.present() && layer.expert_map.shape[0] > up[0])
      segments.fill = static_cast<float>(up[0]) / static_cast<float>(layer.expert_map.shape[0]);
    live_rows = arena.integers({1});
    input = take_quantized(arena, layer.input,
                           {has_scale_for_each_expert(layer.input) ? slots : ids.tokens, up[2]});
    down_input = take_quantized(arena, layer.down_input, {slots, up[1]});
    const TensorLayout hidden_layout = aligned_rows(x.dtype, slots, up[1]);
    const TensorLayout rows_layout = aligned_rows(x.dtype, slots, up[2]);
    // Once the hidden values are quantized, the second product may write over them.
    rows =
        rows_layout.view(arena.take(std::max(rows_layout.bytes(), down_input ? hidden_layout.bytes() : 0)));
    hidden = down_input ? hidden_layout.view(rows.data) : arena.take(hidden_layout);
  }
};

Status check_input(std::string_view scale_name, const ExpertInput& input, int64_t experts) {
  const Scheme scheme = input.scheme.value_or(presets::fp8_token);
  NC_RETURN_IF_ERROR(validate(scheme));
  if (scheme.two_level())
    return invalid("the activations' global scale would mix tokens; use a scheme with one level of scales");
  if (!input.scale.present()) {
    if (scheme.block != Block::tensor()) return {};
    return invalid("a dynamic scale for the whole tensor would mix tokens; give ", scale_name,
                   ", or quantize the activations per token or in groups");
  }
  if (scheme.block != Block::tensor() || scheme.scale_format != ScaleFormat::fp32 || scheme.zero_point)
    return invalid(scale_name, " needs per-tensor activations, with an fp32 scale and no zero point");
  api::Arguments arguments;
  arguments.array(scale_name, input.scale,
                  {DType::fp32, {has_scale_for_each_expert(input) ? experts : 1}, {1}}, api::Access::read);
  return arguments.finish();
}

Status check_sizes(const TensorView& x, const ExpertIds& ids, const ExpertLayer& layer) {
  const Dims& up = layer.w_up.view.shape;
  const Dims& down = layer.w_down.view.shape;
  if (up.rank() != 3 || down != Dims{up[0], up[2], up[1]})
    return invalid("w_up has shape ", up, ", and w_down ", down, "; they must be [E, I, H] and [E, H, I]");
  if (layer.w_gate && layer.w_gate->view.shape != up)
    return invalid("w_gate has shape ", layer.w_gate->view.shape, ", and w_up ", up,
                   "; they must have one shape");
  NC_RETURN_IF_ERROR(validate(up, layer.w_up.view.scheme));
  NC_RETURN_IF_ERROR(api::validate(ids));
  if (x.shape != Dims{ids.tokens, up[2]}) {
    return invalid("x has shape ", x.shape, ", and ids ", Dims{ids.tokens, ids.k}, "; x must have shape ",
                   Dims{ids.tokens, up[2]});
  }
  if (!formats::holds_floats(x.dtype)) return invalid("x is ", x.dtype, "; it must be fp32, fp16 or bf16");
  if (!layer.w_gate && layer.bias_gate.present()) return invalid("bias_gate is given without w_gate");
  if (layer.expert_map.present() && layer.expert_map.shape.rank() != 1)
    return invalid("expert_map has shape ", layer.expert_map.shape, "; it must be [all experts]");
  NC_RETURN_IF_ERROR(check_input("input_scale", layer.input, up[0]));
  NC_RETURN_IF_ERROR(check_input("down_input_scale", layer.down_input, up[0]));
  return validate(Dims{std::max(ids.tokens * ids.k, ids.tokens), std::max(up[1], up[2])}, Scheme{});
}

class LayerCall {
 public:
  LayerCall(const Context& context, const TensorView& x, const problem::Matrix& x_rows, const ExpertIds& ids,
            const ExpertLayer& layer, const Intermediates& parts)
      : context_(context), x_(x), x_rows_(x_rows), ids_(ids), layer_(layer), parts_(parts) {}

  // Checks all the steps, so that a refusal comes before anything is written.
  Status reduce(const TensorView& weights, const TensorView& out) {
    NC_RETURN_IF_ERROR(api::sort_problem(ids_, parts_.segments, layer_.expert_map, sort_));
    NC_RETURN_IF_ERROR(reduce_products());
    NC_RETURN_IF_ERROR(api::combine_problem(parts_.rows, parts_.segments, weights, out, combine_));
    combine_.slots.routing = sort_.routing;
    if (layer_.expert_map.present()) sort_.live_rows = static_cast<int32_t*>(parts_.live_rows.data);
    if (!sorts()) {
      combine_.slots.rows = nullptr;
      sort_.live_rows = nullptr;
      for (problem::Segments* segments : {&up_.segments, &down_.segments})
        *segments = {.slots = sort_.routing,
                     .input_rows = segments->input_rows,
                     .expected_rows = segments->expected_rows};
    }
    // No grouped product lets the next kernel start before its own inputs are complete.
    down_.segments.settled = !up_.empty();
    return {};
  }

  Status run() const {
    if (sorts()) NC_RETURN_IF_ERROR(api::dispatch(context_, sort_));
    if (parts_.input) {
      const bool copies = has_scale_for_each_expert(layer_.input);
      NC_RETURN_IF_ERROR(quantize_input(layer_.input, copies ? parts_.rows : x_, *parts_.input, copies));
    }
    NC_RETURN_IF_ERROR(api::multiply(context_, up_));
    if (parts_.down_input)
      NC_RETURN_IF_ERROR(quantize_input(layer_.down_input, parts_.hidden, *parts_.down_input, false));
    NC_RETURN_IF_ERROR(api::multiply(context_, down_));
    return api::dispatch(context_, combine_);
  }

 private:
  bool sorts() const { return ids_.tokens != 1 || !context_.device.is_gpu(); }

  Status reduce_products() {
    const bool gated = layer_.w_gate.has_value();
    const SegmentsView sorted = parts_.segments.without_sources();
    const LinearOptions options{.bias = gated ? layer_.bias_gate : layer_.bias_up,
                                .activation = layer_.activation,
                                .bias_up = gated ? layer_.bias_up : TensorView{},
                                .swiglu = layer_.swiglu};
    NC_RETURN_IF_ERROR(api::linear_problem(
        parts_.input ? Factor(*parts_.input) : Factor(x_), layer_.w_gate.value_or(layer_.w_up),
        gated ? &layer_.w_up : nullptr, parts_.hidden, options, up_,
        has_scale_for_each_expert(layer_.input) ? &sorted : &parts_.segments));
    const Status down =
        api::linear_problem(parts_.down_input ? Factor(*parts_.down_input) : Factor(parts_.hidden),
                            layer_.w_down, nullptr, parts_.rows, {.bias = layer_.bias_down}, down_, &sorted);
    return down.ok() ? down : invalid("in the down projection, ", down.message());
  }

  // With `copies`, each row of `values` first gets its token.
  Status quantize_input(const ExpertInput& input, const TensorView& values, const QuantizedView& q,
                        bool copies) const {
    QuantizeOptions options{.scale = input.scale};
    if (sort_.live_rows != nullptr && values.data != x_.data) options.num_rows = parts_.live_rows;
    if (has_scale_for_each_expert(input)) {
      const problem::SpreadScales spread{.slots = combine_.slots,
                                         .expert_scales = static_cast<const float*>(input.scale.data),
                                         .row_scales = static_cast<float*>(q.scale.data),
                                         .x = x_rows_,
                                         .rows = combine_.rows,
                                         .halves = copies ? combine_.columns * (size_of(x_.dtype) / 2) : 0};
      NC_RETURN_IF_ERROR(api::dispatch(context_, spread));
      options.scale = q.scale;
    }
    return quantize(context_, values, q, options);
  }

  const Context& context_;
  const TensorView& x_;
  problem::Matrix x_rows_;
  const ExpertIds& ids_;
  const ExpertLayer& layer_;
  const Intermediates& parts_;
  problem::Sort sort_;
  problem::Linear up_;
  problem::Linear down_;
  problem::Combine combine_;
};

}  // namespace

size_t experts_workspace_size(const TensorView& x, const ExpertIds& ids, const ExpertLayer& layer) {
  if (!check_sizes(x, ids, layer).ok()) return 0;
  Arena arena(nullptr);
  [[maybe_unused]] const Intermediates parts(arena, x, ids, layer);
  return arena.used();
}

Status experts(const Context& context, const TensorView& x, const ExpertIds& ids, const TensorView& weights,
               const ExpertLayer& layer, const TensorView& out) {
  NC_RETURN_IF_ERROR(check_sizes(x, ids, layer));
  api::Arguments arguments;
  const problem::Matrix x_rows = arguments.float_rows("x", x, x.shape, api::Access::read);
  arguments.workspace(context.workspace, experts_workspace_size(x, ids, layer));
  NC_RETURN_IF_ERROR(arguments.finish());

  Arena arena(context.workspace.data());
  const Intermediates parts(arena, x, ids, layer);
  LayerCall call(context, x, x_rows, ids, layer, parts);
  NC_RETURN_IF_ERROR(call.reduce(weights, out));
  return call.run();
}

}  // namespace narrowcast
