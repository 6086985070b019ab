#pragma once

#include <cmath>

#include "api/message.hpp"
#include "narrowcast/activation.hpp"

namespace narrowcast::api {

inline Status check_activation(Activation activation, const SwiGlu& swiglu, bool gated) {
  if (name(activation).empty()) return invalid("the activation is none of Activation's values");
  if (activation != Activation::swiglu) {
    return swiglu == SwiGlu{} ? Status()
                              : invalid("swiglu is set, and the activation is ", activation,
                                        "; those numbers need Activation::swiglu");
  }
  if (!gated) return invalid("the activation is swiglu, which needs an up projection; use gated_linear");
  if (!std::isfinite(swiglu.alpha) || !std::isfinite(swiglu.up_offset)) {
    return invalid("swiglu's alpha is ", swiglu.alpha, ", and its up_offset ", swiglu.up_offset,
                   "; both must be finite");
  }
  return swiglu.limit > 0 ? Status() : invalid("swiglu's limit is ", swiglu.limit, "; it must be positive");
}

}  // namespace narrowcast::api
