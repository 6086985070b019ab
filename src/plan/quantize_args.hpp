#pragma once

#include "narrowcast/formats/problem.hpp"
#include "narrowcast/kernels/arguments.hpp"

namespace narrowcast::plan {

// The arguments that do not depend on which kernel runs.
kernels::QuantizeArgs quantize_args(const formats::QuantizeProblem& problem);

}  // namespace narrowcast::plan
