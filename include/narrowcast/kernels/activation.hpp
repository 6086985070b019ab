// Each activation takes at most two special-function instructions, which are what an epilogue waits for.
#pragma once

#include <numbers>

#include "narrowcast/activation.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/formats/bits.hpp"

namespace narrowcast::kernels {

NC_DEVICE float relu(float x) { return x < 0 ? 0.0F : x; }  // keeps NaN

// x / (1 + 2^exponent)
NC_DEVICE float times_sigmoid(float x, float exponent) {
  return x * device::rough_reciprocal(1 + device::rough_exp2(exponent));
}

// relu(x) - t Φ(-t), with t = |x|. The polynomial is a minimax fit of log2 Φ(-t) that puts t Φ(-t) within
// 1.2e-7. It falls to -128 at the largest t, so the tail ends in underflow.
NC_DEVICE float gelu(float x) {
  const float t = fminf(fabsf(x), 14);
  float log_tail = fmaf(t, 2.75086677e-05F, -0.000718793191F);
  log_tail = fmaf(t, log_tail, 0.00790922903F);
  log_tail = fmaf(t, log_tail, -0.0531368703F);
  log_tail = fmaf(t, log_tail, -0.458983749F);
  log_tail = fmaf(t, log_tail, -1.1511308F);
  return fmaf(-t, device::rough_exp2(fmaf(t, log_tail, -1)), device::max_or_nan(x, 0));
}

NC_DEVICE float relu2(float x) { return relu(x) * relu(x); }

// NOLINTNEXTLINE(modernize-use-std-numbers): the factor is only close to ln 10
NC_DEVICE float gelu_tanh(float x) { return times_sigmoid(x, x * fmaf(x * x, -0.102943240F, -2.30220820F)); }

// This takes no lambda, which clang leaves as a call where it thinks that the path is cold.
template <float (*Function)(float), int N>
NC_DEVICE void apply_to_each(float (&values)[N]) {
  NC_UNROLL
  for (float& value : values) value = Function(value);
}

// Branches once for all the values. A kernel without a gate is never given swiglu, so it has no code for it.
template <bool MayGate = true, int N>
NC_DEVICE void activate(Activation activation, const SwiGlu& swiglu, float (&values)[N]) {
  switch (activation) {
    case Activation::identity: return;
    case Activation::relu: return apply_to_each<relu>(values);
    case Activation::relu2: return apply_to_each<relu2>(values);
    case Activation::gelu: return apply_to_each<gelu>(values);
    case Activation::gelu_tanh: return apply_to_each<gelu_tanh>(values);
    case Activation::swiglu:
      if constexpr (MayGate) {
        NC_UNROLL
        for (float& value : values) value = formats::smaller(value, swiglu.limit);  // fminf would drop NaN
      }
      [[fallthrough]];
    case Activation::silu: {  // whose alpha is always 1
      const float factor = (MayGate ? swiglu.alpha : 1) * -std::numbers::log2e_v<float>;
      NC_UNROLL
      for (float& value : values) value = times_sigmoid(value, value * factor);
    }
  }
}

// Turns up projections into what multiplies the activated gates. Only a SwiGLU changes them.
template <int N>
NC_DEVICE void adjust_up(Activation activation, const SwiGlu& swiglu, float (&up)[N]) {
  if (activation != Activation::swiglu) return;
  NC_UNROLL
  for (float& value : up)
    value = formats::smaller(formats::larger(value, -swiglu.limit), swiglu.limit) + swiglu.up_offset;
}

}  // namespace narrowcast::kernels
