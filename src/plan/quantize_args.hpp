#pragma once

#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/problem/quantize.hpp"

namespace narrowcast::plan {

// The arguments that do not depend on which kernel runs.
kernels::QuantizeArgs quantize_args(const problem::Quantize& problem);

}  // namespace narrowcast::plan
