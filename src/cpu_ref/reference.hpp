// The contract of docs/numerics.md as plain loops. It shares no code with the kernels.
#pragma once

#include "narrowcast/context.hpp"
#include "narrowcast/formats/linear_problem.hpp"
#include "narrowcast/formats/problem.hpp"

namespace narrowcast::cpu_ref {

void run(const Context& context, const formats::QuantizeProblem& problem);
void run(const Context& context, const formats::DequantizeProblem& problem);
void run(const Context& context, const formats::CopyScalesProblem& problem);
void run(const Context& context, const formats::FnuzCodesProblem& problem);
void run(const Context& context, const formats::LinearProblem& problem);
void run(const Context& context, const formats::PrepackProblem& problem);

}  // namespace narrowcast::cpu_ref
