// The private operators under route, sort_by_expert, combine and Experts. narrowcast/_core/ops.py has their
// fake kernels.
#include <torch/csrc/stable/library.h>

#include <optional>
#include <tuple>
#include <vector>

#include "narrowcast/narrowcast.hpp"
#include "python/csrc/factor_arguments.hpp"
#include "python/csrc/product.hpp"
#include "python/csrc/swiglu.hpp"
#include "python/csrc/tuning.hpp"

namespace narrowcast::python {
namespace {

TensorLayout dense(DType dtype, const Dims& shape) {
  raise_on_error(validate(shape, Scheme{}));
  return {dtype, shape, contiguous_strides(shape)};
}

// The library says what is wrong with a tensor that lacks this dimension.
int64_t size(const TensorView& view, int dimension) {
  return dimension < view.shape.rank() ? view.shape[dimension] : 0;
}

std::tuple<Tensor, Tensor> route_operator(const Tensor& logits, int64_t k, int64_t score, Maybe bias,
                                          int64_t groups, int64_t top_groups, bool renormalize,
                                          double scale) {
  Call call(logits);
  const TensorView rows = call.rows("logits", logits);
  std::vector<Tensor> outputs;
  const TensorView ids = call.allocate(dense(DType::int32, {size(rows, 0), k}), outputs);
  const TensorView weights = call.allocate(dense(DType::fp32, ids.shape), outputs);
  call.finish(route(call.context(), rows, ids, weights,
                    {.score = static_cast<RouterScore>(score),
                     .bias = call.laid_out("bias", bias, {}),
                     .groups = groups,
                     .top_groups = top_groups,
                     .renormalize = renormalize,
                     .scale = static_cast<float>(scale)}));
  return {outputs[0], outputs[1]};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> sort_operator(const Tensor& tensor, int64_t experts,
                                                         Maybe expert_map) {
  Call call(tensor);
  const ExpertIds ids = call.ids(tensor);
  std::vector<Tensor> outputs;
  const auto integers = [&](const Dims& shape) { return call.allocate(dense(DType::int32, shape), outputs); };
  const SegmentsView out{integers({experts}), integers({experts}), integers({ids.tokens * ids.k}),
                         integers({ids.tokens, ids.k})};
  call.finish(sort_by_expert(call.context(), ids, out, call.laid_out("expert_map", expert_map, {})));
  return {outputs[0], outputs[1], outputs[2], outputs[3]};
}

void combine_out(const Tensor& out, const Tensor& rows, const Tensor& slot_rows, Maybe sources,
                 const Tensor& weights) {
  Call call(rows);
  const SegmentsView segments{.sources = call.view("segments.sources", sources),
                              .slot_rows = call.laid_out("segments.slot_rows", slot_rows, {})};
  const TensorView input = call.rows("rows", rows);
  const TensorView factors = call.rows("weights", weights);
  call.finish(combine(call.context(), input, segments, factors, call.output_rows("out", out)));
}

Tensor combine_operator(const Tensor& rows, const Tensor& slot_rows, Maybe sources, const Tensor& weights) {
  const Call call(rows);
  const TensorView view = call.view("rows", rows);
  Tensor out =
      call.allocate(dense(view.dtype, {size(call.view("segments.slot_rows", slot_rows), 0), size(view, 1)}));
  combine_out(out, rows, slot_rows, sources, weights);
  return out;
}

// The activations' scheme is as scheme_code.hpp has it. Each product has it, or -1 to be weight-only.
#define NC_EXPERTS_SCHEMA \
  "Tensor x, Tensor ids, Tensor weights, Tensor? expert_map, " NC_FACTOR_SCHEMA("gate") NC_FACTOR_SCHEMA("up") NC_FACTOR_SCHEMA("down") \
  "Tensor? bias_gate, Tensor? bias_up, Tensor? bias_down, int input_scheme, int down_input_scheme, " \
  "float? code_max, float? min_scale, float? amax_limit, Tensor? input_scale, Tensor? down_input_scale, " \
  "bool batch_invariant, int activation" NC_SWIGLU_SCHEMA

struct LayerArguments {
  Maybe bias_gate;
  Maybe bias_up;
  Maybe bias_down;
  int64_t input_scheme;
  int64_t down_input_scheme;
  Number code_max;
  Number min_scale;
  Number amax_limit;
  Maybe input_scale;
  Maybe down_input_scale;
  bool batch_invariant;
  int64_t activation;
  double alpha;
  Number limit;
  double up_offset;

  ExpertLayer layer(Call& call, const FactorArguments& gate, const FactorArguments& up,
                    const FactorArguments& down) const {
    const auto use = [](int64_t scheme) { return scheme < 0 ? Use::any_weight : Use::weight; };
    const auto scheme = [this](int64_t code) {
      return code < 0 ? std::nullopt : std::optional(scheme_of(code, code_max, min_scale, amax_limit));
    };
    return {
        .w_gate =
            gate.data ? std::optional(gate.factor(call, api::kGateNames, use(input_scheme))) : std::nullopt,
        .w_up = up.factor(call, api::kUpNames, use(input_scheme)),
        .w_down = down.factor(call, api::kWeightNames, use(down_input_scheme)),
        .bias_gate = call.bias("bias_gate", bias_gate),
        .bias_up = call.bias("bias_up", bias_up),
        .bias_down = call.bias("bias_down", bias_down),
        .activation = static_cast<Activation>(activation),
        .swiglu = swiglu_of(alpha, limit, up_offset),
        .input = {scheme(input_scheme), call.laid_out("input_scale", input_scale, {})},
        .down_input = {scheme(down_input_scheme), call.laid_out("down_input_scale", down_input_scale, {})},
        .batch_invariant = batch_invariant};
  }
};

// The packs stand for the members of FactorArguments and LayerArguments.
template <class... Parts>
struct WithWeights {
  template <class... Options>
  struct Operators {
    static void mutating(const Tensor& out, const Tensor& x, const Tensor& id_tensor, const Tensor& weights,
                         Maybe expert_map, Parts... gate, Parts... up, Parts... down, Options... options) {
      Call call(x);
      ExpertLayer layer = LayerArguments{options...}.layer(call, {gate...}, {up...}, {down...});
      layer.expert_map = call.laid_out("expert_map", expert_map, {});
      TensorView input = call.rows("x", x);
      if ((layer.w_up.prepacked || layer.batch_invariant) && input.shape.rank() == 2)
        input = aligned_rows(call, input);
      const ExpertIds ids = call.ids(id_tensor);
      const TensorView factors = call.rows("weights", weights);
      const auto table = InstalledTable::get();
      Context context = call.context(experts_workspace_size(input, ids, layer));
      context.tuning = table.get();
      call.finish(experts(context, input, ids, factors, layer, call.output_rows("out", out)));
    }

    static Tensor allocating(const Tensor& x, const Tensor& ids, const Tensor& weights, Maybe expert_map,
                             Parts... gate, Parts... up, Parts... down, Options... options) {
      const Call call(x);
      const TensorView view = call.view("x", x);
      Tensor out = call.allocate(dense(view.dtype, view.shape));
      mutating(out, x, ids, weights, expert_map, gate..., up..., down..., options...);
      return out;
    }
  };
};

using Experts =
    WithFactorParts<WithWeights>::Operators<Maybe, Maybe, Maybe, int64_t, int64_t, Number, Number, Number,
                                            Maybe, Maybe, bool, int64_t, double, Number, double>;

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("route", TORCH_BOX(&route_operator));
  library.impl("sort_by_expert", TORCH_BOX(&sort_operator));
  library.impl("combine", TORCH_BOX(&combine_operator));
  library.impl("combine_out", TORCH_BOX(&combine_out));
  library.impl("experts", TORCH_BOX(&Experts::allocating));
  library.impl("experts_out", TORCH_BOX(&Experts::mutating));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowcast, library) {
  library.def(
      "route(Tensor logits, int k, int score, Tensor? bias, int groups, int top_groups, bool renormalize, "
      "float scale) -> (Tensor, Tensor)");
  library.def(
      "sort_by_expert(Tensor ids, int experts, Tensor? expert_map) -> (Tensor, Tensor, Tensor, Tensor)");
  library.def("combine(Tensor rows, Tensor slot_rows, Tensor? sources, Tensor weights) -> Tensor");
  library.def(
      "combine_out(Tensor(a!) out, Tensor rows, Tensor slot_rows, Tensor? sources, Tensor weights) -> ()");
  library.def("experts(" NC_EXPERTS_SCHEMA ") -> Tensor");
  library.def("experts_out(Tensor(a!) out, " NC_EXPERTS_SCHEMA ") -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(narrowcast, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(narrowcast, CUDA, library) { register_kernels(library); }

}  // namespace narrowcast::python
