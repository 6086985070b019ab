// Exported programs hold the operators' schemas, so a SwiGLU's numbers go to operators of their own. Each is
// its namesake with these arguments added.
#pragma once

#include "narrowcast/activation.hpp"
#include "python/csrc/scheme_code.hpp"

namespace narrowcast::python {

#define NC_SWIGLU_SCHEMA ", float swiglu_alpha, float? swiglu_limit, float swiglu_up_offset"

inline SwiGlu swiglu_of(double alpha, Number limit, double up_offset) {
  return {static_cast<float>(alpha), to_float(limit).value_or(SwiGlu{}.limit), static_cast<float>(up_offset)};
}

}  // namespace narrowcast::python
