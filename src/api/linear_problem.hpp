#pragma once

#include "narrowcast/linear.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::api {

// Checks a product's arguments, and reduces them to what the planner takes. It reads no tensor's memory.
Status linear_problem(const Factor& a, const Factor& w, const Factor* w_up, const TensorView& out,
                      const LinearOptions& options, problem::Linear& problem);

}  // namespace narrowcast::api
