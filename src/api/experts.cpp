// A whole layer: sort, quantize, multiply, quantize, multiply and combine, all in one workspace.
#include "narrowcast/experts.hpp"

#include <algorithm>

#include "api/dispatch.hpp"
#include "api/experts_workspace.hpp"
#include "api/geometry.hpp"
#include "api/linear_problem.hpp"
#include "api/message.hpp"
#include "api/operand.hpp"
#include "api/routing.hpp"
#include "matmul/run.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/operations.hpp"

namespace narrowcast {
namespace {

using api::ExpertsWorkspace;
using api::has_scale_for_each_expert;
using api::invalid;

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

// Of codes in the workspace.
problem::Matrix rows_of(const QuantizedView& q) {
  return {static_cast<std::byte*>(q.data.data), q.data.strides[0]};
}

class LayerCall {
 public:
  LayerCall(const Context& context, const TensorView& x, const problem::Matrix& x_rows, const ExpertIds& ids,
            const ExpertLayer& layer, const ExpertsWorkspace& parts)
      : context_(context), x_(x), x_rows_(x_rows), ids_(ids), layer_(layer), parts_(parts) {}

  // Checks all that a caller can get wrong, so that a refusal comes before anything is written.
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
    if (parts_.down_input && parts_.down_input->scheme == presets::fp8_group128)
      up_.requantized = {rows_of(*parts_.down_input), static_cast<float*>(parts_.down_input->scale.data)};
    // The first product does not let the next kernel start before its own inputs are complete.
    down_.segments.settled = !up_.empty();
    return {};
  }

  Status run() const {
    if (sorts()) NC_RETURN_IF_ERROR(api::dispatch(context_, sort_));
    NC_RETURN_IF_ERROR(prepare_input());
    if (parts_.input && !up_.a.quantized())
      NC_RETURN_IF_ERROR(dequantize(context_, *parts_.input, parts_.decoded_input));
    bool requantized = false;
    NC_RETURN_IF_ERROR(api::multiply(context_, up_, {}, &requantized));
    if (parts_.down_input && !requantized)
      NC_RETURN_IF_ERROR(quantize_rows(layer_.down_input, parts_.hidden, *parts_.down_input, {}));
    if (parts_.down_input && !down_.a.quantized())
      NC_RETURN_IF_ERROR(dequantize(context_, *parts_.down_input, parts_.decoded_down_input));
    NC_RETURN_IF_ERROR(api::multiply(context_, down_));
    return api::dispatch(context_, combine_);
  }

 private:
  bool sorts() const { return ids_.tokens != 1 || !context_.device.is_gpu(); }

  // Where no tuned kernel takes a quantized input, it is decoded, and the product is weight-only.
  template <class Reduce>
  Status reduce_product(const Factor& input, const TensorView& decoded, problem::Linear& product,
                        Reduce reduce) const {
    NC_RETURN_IF_ERROR(reduce(input, product));
    if (decoded.dtype != DType::none && context_.device.is_gpu() &&
        !matmul::is_tuned(context_.device, product))
      NC_RETURN_IF_ERROR(reduce(decoded, product));
    return api::check_invariance(context_, "x", product);
  }

  Status reduce_products() {
    const bool gated = layer_.w_gate.has_value();
    const SegmentsView sorted = parts_.segments.without_sources();
    const auto reduce_up = [&](const Factor& a, problem::Linear& product) {
      const LinearOptions options{.bias = gated ? layer_.bias_gate : layer_.bias_up,
                                  .activation = layer_.activation,
                                  .bias_up = gated ? layer_.bias_up : TensorView{},
                                  .swiglu = layer_.swiglu,
                                  .batch_invariant = layer_.batch_invariant};
      return api::linear_problem(a, layer_.w_gate.value_or(layer_.w_up), gated ? &layer_.w_up : nullptr,
                                 parts_.hidden, options, product,
                                 parts_.sorted_input ? &sorted : &parts_.segments);
    };
    const auto reduce_down = [&](const Factor& a, problem::Linear& product) {
      return api::linear_problem(a, layer_.w_down, nullptr, parts_.rows,
                                 {.bias = layer_.bias_down, .batch_invariant = layer_.batch_invariant},
                                 product, &sorted);
    };
    NC_RETURN_IF_ERROR(
        reduce_product(parts_.input ? Factor(*parts_.input) : Factor(parts_.sorted_input ? parts_.rows : x_),
                       parts_.decoded_input, up_, reduce_up));
    const Status down = reduce_product(parts_.down_input ? Factor(*parts_.down_input) : Factor(parts_.hidden),
                                       parts_.decoded_down_input, down_, reduce_down);
    return down.ok() ? down : invalid("in the down projection, ", down.message());
  }

  // Quantizes the tokens, and copies them to the sorted rows, as far as the first product needs either.
  Status prepare_input() const {
    const problem::Spread copy_x{.slots = combine_.slots,
                                 .tokens = x_rows_,
                                 .rows = combine_.rows,
                                 .halves = combine_.columns * (size_of(x_.dtype) / 2)};
    if (!parts_.input) return parts_.sorted_input ? api::dispatch(context_, copy_x) : Status{};
    const QuantizedView& input = *parts_.input;
    if (has_scale_for_each_expert(layer_.input))
      return quantize_rows(layer_.input, parts_.rows, input, copy_x);
    const QuantizedView& q = parts_.unsorted ? *parts_.unsorted : input;
    NC_RETURN_IF_ERROR(quantize(context_, x_, q, {.scale = layer_.input.scale}));
    if (!parts_.unsorted) return {};
    // The rows of codes are padded, so an odd one has a byte to spare.
    const problem::Matrix codes = rows_of(input);
    return api::dispatch(
        context_,
        problem::Spread{.slots = combine_.slots,
                        .tokens = {static_cast<std::byte*>(q.data.data), codes.row_bytes},
                        .rows = codes,
                        .halves = (combine_.columns + 1) / 2,
                        .scales = static_cast<const float*>(q.scale.data),
                        .row_scales = static_cast<float*>(input.scale.data),
                        .scales_per_row =
                            q.scale.data == input.scale.data ? 0 : static_cast<uint32_t>(q.scale.shape[1])});
  }

  // For `values` with a row for each slot. Where each expert has a scale, `spread` runs first, and brings
  // those too.
  Status quantize_rows(const ExpertInput& input, const TensorView& values, const QuantizedView& q,
                       problem::Spread spread) const {
    QuantizeOptions options{.scale = input.scale};
    if (sort_.live_rows != nullptr) options.num_rows = parts_.live_rows;
    if (has_scale_for_each_expert(input)) {
      spread.slots = combine_.slots;
      spread.scales = static_cast<const float*>(input.scale.data);
      spread.row_scales = static_cast<float*>(q.scale.data);
      spread.scales_per_row = 1;
      spread.scales_by_expert = true;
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
  const ExpertsWorkspace& parts_;
  problem::Sort sort_;
  problem::Linear up_;
  problem::Linear down_;
  problem::Combine combine_;
};

}  // namespace

size_t experts_workspace_size(const TensorView& x, const ExpertIds& ids, const ExpertLayer& layer) {
  if (!check_sizes(x, ids, layer).ok()) return 0;
  return ExpertsWorkspace(nullptr, x, ids, layer).bytes;
}

Status experts(const Context& context, const TensorView& x, const ExpertIds& ids, const TensorView& weights,
               const ExpertLayer& layer, const TensorView& out) {
  NC_RETURN_IF_ERROR(check_sizes(x, ids, layer));
  api::Arguments arguments;
  const problem::Matrix x_rows = arguments.float_rows("x", x, x.shape, api::Access::read);
  arguments.workspace(context.workspace, experts_workspace_size(x, ids, layer));
  NC_RETURN_IF_ERROR(arguments.finish());

  const ExpertsWorkspace parts(context.workspace.data(), x, ids, layer);
  LayerCall call(context, x, x_rows, ids, layer, parts);
  NC_RETURN_IF_ERROR(call.reduce(weights, out));
  return call.run();
}

}  // namespace narrowcast
