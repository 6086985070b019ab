// Mixtures of experts: a whole layer, and its parts. docs/experts.md gives the contract.
//
// There are T tokens and E experts. Each token has k slots, and each slot names an expert. Sorting gives
// every slot a row, so there are R = T × k rows. Nothing here waits for the device, and no value in the
// device's memory can cause an access out of bounds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "narrowcast/linear.hpp"

namespace narrowcast {

enum class RouterScore : uint8_t { softmax, sigmoid };

inline constexpr int64_t kMaxRoutedExperts = 2048;
inline constexpr int64_t kMaxExpertGroups = 256;

struct RouteOptions {
  RouterScore score = RouterScore::softmax;
  TensorView bias{};  // [E] floats, which are added to the scores for the choice alone
  // The experts form this many equal groups, and only the best `top_groups` are chosen from. A group ranks by
  // its best expert or, with a bias, by the sum of its best two.
  int64_t groups = 1;
  int64_t top_groups = 1;
  bool renormalize = true;  // makes a token's weights add up to 1, before `scale` multiplies them
  float scale = 1;
};

// Chooses each token's experts, the best first. `logits` is [T, E] floats, `ids` is [T, k] int32, and
// `weights` is [T, k] fp32. The ids are distinct and valid whatever the logits, and a tie goes to the lower
// one.
Status route(const Context& context, const TensorView& logits, const TensorView& ids,
             const TensorView& weights, const RouteOptions& options = {});

// Each slot's expert, as contiguous [T, k] integers. A slot is skipped if its id names no expert.
struct ExpertIds {
  ExpertIds(const int32_t* ids, int64_t token_count, int64_t slots_per_token)
      : data(ids), bytes_each(sizeof(*ids)), tokens(token_count), k(slots_per_token) {}
  ExpertIds(const int64_t* ids, int64_t token_count, int64_t slots_per_token)
      : data(ids), bytes_each(sizeof(*ids)), tokens(token_count), k(slots_per_token) {}

  const void* data;
  int bytes_each;
  int64_t tokens;
  int64_t k;
};

// Expert e has the counts[e] rows from starts[e] on. All the tensors are int32. Segments must not overlap,
// and whatever part of one lies outside the R rows is left out.
struct SegmentsView {
  TensorView starts{};     // [E]
  TensorView counts{};     // [E]
  TensorView sources{};    // [R]: the row of the input that each row reads. Without it, row r reads row r
  TensorView slot_rows{};  // [T, k]: each slot's row, or -1. Only sort_by_expert and combine use it
  // About what share of the R rows lies in segments. It bears only on the choice of kernel.
  float fill = 1;

  // For a second product, whose input is already sorted.
  SegmentsView without_sources() const { return {starts, counts, {}, slot_rows, fill}; }
};

// A stable sort, which fills all four tensors of `out`. The rows of skipped slots come last.
// `expert_map` is int32: for each id, its index among the E experts that are here, or -1.
Status sort_by_expert(const Context& context, const ExpertIds& ids, const SegmentsView& out,
                      const TensorView& expert_map = {});

// [R, N]. For arguments that do not fit together it is some shape, and the product says why.
Dims grouped_linear_shape(const Factor& a, const Factor& w, const SegmentsView& segments);

// `linear`, where each segment's rows take their own expert's weight. `a` is 2-D, `w` is [E, N, K], any bias
// is [E, N], and `out` is [R, N]. Rows outside the segments are not written. These need no workspace.
Status grouped_linear(const Context& context, const Factor& a, const Factor& w, const SegmentsView& segments,
                      const TensorView& out, const LinearOptions& options = {});
Status grouped_gated_linear(const Context& context, const Factor& a, const Factor& w_gate, const Factor& w_up,
                            const SegmentsView& segments, const TensorView& out,
                            const LinearOptions& options = {.activation = Activation::silu});

// As survey_linear.
Status survey_grouped_linear(const Context& context, const Factor& a, const Factor& w, const Factor* w_up,
                             const SegmentsView& segments, const TensorView& out,
                             const LinearOptions& options, LinearSurvey& survey);

// out[t] = the sum over j of weights[t, j] × rows[slot_rows[t, j]], in fp32 and in the order of j. The weight
// of a skipped slot is not read. `rows` is [R, H], `weights` is [T, k] and `out` is [T, H], all floats.
Status combine(const Context& context, const TensorView& rows, const SegmentsView& segments,
               const TensorView& weights, const TensorView& out);

// How a product's input is quantized. Without a scheme it is not, and the product is weight-only.
struct ExpertInput {
  std::optional<Scheme> scheme{};  // a scale must be static, or lie within a row
  TensorView scale{};              // static, for a per-tensor scheme: one fp32, or E
};

// Expert e gives down_e(activation(gate_e(x)) × up_e(x)), or down_e(activation(up_e(x))) without a gate.
struct ExpertLayer {
  std::optional<Factor> w_gate;  // [E, I, H]
  Factor w_up;                   // [E, I, H]
  Factor w_down;                 // [E, H, I]
  TensorView bias_gate{};        // [E, I]
  TensorView bias_up{};          // [E, I]
  TensorView bias_down{};        // [E, H]
  Activation activation = Activation::silu;
  SwiGlu swiglu{};
  ExpertInput input{};
  ExpertInput down_input{};
  TensorView expert_map{};
  bool batch_invariant = false;  // as in LinearOptions, for each token
};

// It depends on shapes, types and schemes alone. The CPU needs it too.
size_t experts_workspace_size(const TensorView& x, const ExpertIds& ids, const ExpertLayer& layer);

// out[t] = the sum over j of weights[t, j] × expert ids[t, j] of x[t]. x and out are [T, H], and may be the
// same.
Status experts(const Context& context, const TensorView& x, const ExpertIds& ids, const TensorView& weights,
               const ExpertLayer& layer, const TensorView& out);

}  // namespace narrowcast
