// The contract of docs/numerics.md as plain loops. It shares no code with the kernels.
#pragma once

#include "narrowcast/context.hpp"
#include "narrowcast/problem/experts.hpp"
#include "narrowcast/problem/linear.hpp"
#include "narrowcast/problem/quantize.hpp"

namespace narrowcast::cpu_ref {

void run(const Context& context, const problem::Quantize& problem);
void run(const Context& context, const problem::Dequantize& problem);
void run(const Context& context, const problem::CopyScales& problem);
void run(const Context& context, const problem::FnuzCodes& problem);
void run(const Context& context, const problem::Linear& problem);
void run(const Context& context, const problem::Prepack& problem);
void run(const Context& context, const problem::Route& problem);
void run(const Context& context, const problem::Sort& problem);
void run(const Context& context, const problem::Spread& problem);
void run(const Context& context, const problem::Combine& problem);

}  // namespace narrowcast::cpu_ref
