#pragma once

#include <optional>
#include <string_view>

#include "narrowcast/experts.hpp"
#include "narrowcast/linear.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::api {

// Checks a product's arguments, and reduces them to what the planner takes. It reads no tensor's memory.
Status linear_problem(const Factor& a, const Factor& w, const Factor* w_up, const TensorView& out,
                      const LinearOptions& options, problem::Linear& problem,
                      const SegmentsView* segments = nullptr);

// `name` is that of the activations.
Status check_invariance(const Context& context, std::string_view name, const problem::Linear& problem);

// `requantized`, if given, is set if the product wrote `problem.requantized`.
Status multiply(const Context& context, const problem::Linear& problem,
                const std::optional<LinearPlan>& plan = {}, bool* requantized = nullptr);

}  // namespace narrowcast::api
