// From a sum over K to the value that is stored: scales, bias, activation, gate and output scale. Every GPU
// family calls these, and adds only where its sums lie and how it stores.
#pragma once

#include <type_traits>

#include "narrowcast/device/device.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/kernels/activation.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::kernels {

// A code means (code + offset) * scale.
struct alignas(8) ScaleAndOffset {
  float scale;
  float offset;
};

struct alignas(8) ScaleAndBias {
  float scale;
  float bias;
};

// What an FP8 or int8 output is divided by, and what is then added to it.
struct alignas(16) OutputScale {
  float scale;
  float reciprocal;
  float offset;

  // The residual corrects the quotient as in quantize/encoder.hpp, unless it overflows.
  NC_DEVICE float apply(float value) const {
    const float rough = value * reciprocal;
    const float exact = fmaf(fmaf(-rough, scale, value), reciprocal, rough);
    return (fabsf(exact) <= formats::largest_finite(DType::fp32) ? exact : rough) + offset;
  }
};

// One projection's value before the activation.
NC_DEVICE float scaled_and_biased(float sum, float token_scale, const ScaleAndBias& channel) {
  return fmaf(sum * token_scale, channel.scale, channel.bias);
}

// The tags that `finish_values` passes, to ask for a projection.
using FirstProjection = std::false_type;
using UpProjection = std::true_type;

// Works out N values of the output, all but their rounding.
//   project(tag, values)   fills in one projection's N values, by `scaled_and_biased`
//   output_scale(i)        gives the OutputScale of value i
// A kernel that is never planned with a gate, or with an 8-bit output, clears that flag and has no code for
// it.
template <bool MayGate, bool Codes, int N, class Project, class GetOutputScale>
NC_DEVICE void finish_values(const problem::Linear& problem, float (&values)[N], Project project,
                             [[maybe_unused]] GetOutputScale output_scale) {
  project(FirstProjection{}, values);
  activate<MayGate>(problem.activation, problem.swiglu, values);
  if constexpr (MayGate) {
    if (problem.gated) {
      float up[N];
      project(UpProjection{}, up);
      adjust_up(problem.activation, problem.swiglu, up);
      NC_UNROLL
      for (int i = 0; i < N; ++i) values[i] *= up[i];
    }
  }
  if constexpr (Codes) {
    if (size_of(problem.out_dtype) != 1) return;
    NC_UNROLL
    for (int i = 0; i < N; ++i) values[i] = output_scale(i).apply(values[i]);
  }
}

}  // namespace narrowcast::kernels
