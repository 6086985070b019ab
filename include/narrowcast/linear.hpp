// Matrix products of quantized operands. docs/numerics.md gives the formulas and their accuracy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "narrowcast/activation.hpp"
#include "narrowcast/context.hpp"
#include "narrowcast/prepack.hpp"
#include "narrowcast/quantized.hpp"
#include "narrowcast/status.hpp"
#include "narrowcast/tensor.hpp"
#include "narrowcast/tuning.hpp"

namespace narrowcast {

// One side of a product: a quantized tensor, FP8 or int8 codes with no scale, 16-bit activations, or a
// prepacked weight.
struct Factor {
  Factor(const QuantizedView& quantized) : view(quantized) {}
  Factor(const TensorView& tensor);
  Factor(const PrepackedView& w);

  QuantizedView view;
  bool plain = false;      // only `view.data` is present
  bool prepacked = false;  // `view.data` is all its bytes
};

struct LinearOptions {
  TensorView bias{};  // [N] floats
  Activation activation = Activation::identity;
  float scale = 1;          // multiplies the sum, before the bias
  bool fast_accum = false;  // allows FP8 sums to stay in the matrix unit's short accumulator

  TensorView bias_up{};  // for gated_linear, where the two above belong to the gate
  float scale_up = 1;

  // For an FP8 or int8 `out`. A tensor has one float or N, and takes the place of the number.
  TensorView out_scale{};
  TensorView out_offset{};
  float out_scale_value = 1;
  float out_offset_value = 0;

  std::optional<LinearPlan> plan{};  // in place of the tuning table's or the cost model's

  SwiGlu swiglu{};  // for gated_linear with Activation::swiglu

  // A row's bytes then depend only on that row, the weight and the device. It overrides `fast_accum`.
  bool batch_invariant = false;
};

// The output's shape. It is [0] if the two do not fit together; the product then says why.
Dims linear_shape(const Factor& a, const Factor& w);

// Enough for linear and gated_linear with any options, on any device. Zero unless `a` has a zero point.
size_t linear_workspace_size(const Factor& a, const Factor& w);

// At least that, and enough for every plan of the device's fastest family: 32 MB at most. With less, the mma
// family cannot split K, so small products are slower. So can be int8 pairs whose weight has zero points.
size_t fastest_linear_workspace_size(Device device, const Factor& a, const Factor& w);

// out = activation(a · wᵀ + bias). a is [..., M, K] and w is [..., N, K]; their batch dimensions match, or
// one has none. 8-bit weights may be the transposed view of a [..., K, N] tensor.
Status linear(const Context& context, const Factor& a, const Factor& w, const TensorView& out,
              const LinearOptions& options = {});

// out = activation(a · w_gateᵀ + bias) × (a · w_upᵀ + bias_up). The weights have one shape and scheme.
Status gated_linear(const Context& context, const Factor& a, const Factor& w_gate, const Factor& w_up,
                    const TensorView& out, const LinearOptions& options = {.activation = Activation::silu});

// The families of matmul kernels that this device's plans come from, the fastest first. The environment's
// NARROWCAST_DISABLE is read once, and lists families to leave out. This, and every product on a GPU, fails
// if it holds anything else.
Status matmul_families(const DeviceFacts& facts, std::vector<std::string_view>& names);

// A large product that only the general kernel takes gives a warning, once in a process for each reason. By
// default it goes to stderr, and a null handler drops it.
using WarningHandler = void (*)(const std::string& message);
void set_warning_handler(WarningHandler handler);

struct LinearSurvey {
  TuningKey key{};
  // All that can run the call in its workspace, the cost model's choice first.
  std::vector<LinearPlan> plans{};
};

// Checks a call's arguments, and runs nothing. `w_up` is null for `linear`. The CPU has no plans.
Status survey_linear(const Context& context, const Factor& a, const Factor& w, const Factor* w_up,
                     const TensorView& out, const LinearOptions& options, LinearSurvey& survey);

}  // namespace narrowcast
