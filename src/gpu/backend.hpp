// Runs a checked problem on a GPU: plans it, then launches. Matrix products are in src/matmul.
#pragma once

#include "narrowcast/context.hpp"
#include "narrowcast/problem/experts.hpp"
#include "narrowcast/problem/linear.hpp"
#include "narrowcast/problem/quantize.hpp"
#include "narrowcast/status.hpp"

namespace narrowcast::gpu {

Status run(const Context& context, const problem::Quantize& problem);
Status run(const Context& context, const problem::Dequantize& problem);
Status run(const Context& context, const problem::CopyScales& problem);
Status run(const Context& context, const problem::FnuzCodes& problem);
Status run(const Context& context, const problem::Prepack& problem);
Status run(const Context& context, const problem::Expand& problem);
Status run(const Context& context, const problem::Route& problem);
Status run(const Context& context, const problem::Sort& problem);
Status run(const Context& context, const problem::Spread& problem);
Status run(const Context& context, const problem::Combine& problem);

}  // namespace narrowcast::gpu
