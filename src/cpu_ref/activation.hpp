// The activations, in double precision.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "narrowcast/activation.hpp"

namespace narrowcast::cpu_ref {

inline double activated(Activation activation, const SwiGlu& swiglu, double x) {
  using std::numbers::pi;
  switch (activation) {
    case Activation::identity: break;
    case Activation::relu: return x < 0 ? 0 : x;
    case Activation::gelu: return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::gelu_tanh: return x / (1 + std::exp(-std::sqrt(8 / pi) * (x + 0.044715 * x * x * x)));
    case Activation::silu: return x / (1 + std::exp(-x));
    case Activation::relu2: return x < 0 ? 0 : x * x;
    case Activation::swiglu: {
      const double gate = std::min<double>(x, swiglu.limit);
      return gate / (1 + std::exp(-swiglu.alpha * gate));
    }
  }
  return x;
}

inline double gated(Activation activation, const SwiGlu& swiglu, double gate, double up) {
  if (activation == Activation::swiglu)
    up = std::clamp<double>(up, -swiglu.limit, swiglu.limit) + swiglu.up_offset;
  return activated(activation, swiglu, gate) * up;
}

}  // namespace narrowcast::cpu_ref
