// Runs a checked product on a GPU, by the families that the device has and the environment allows.
#pragma once

#include <optional>

#include "matmul/planner.hpp"
#include "narrowcast/linear.hpp"

namespace narrowcast::matmul {

// Fails if NARROWCAST_DISABLE names something that cannot be switched off.
Status families_in_use(const DeviceFacts& facts, FamilySet& usable);

// `requantized`, if given, gets whether the plan wrote `problem.requantized`.
Status run(const Context& context, const problem::Linear& problem, const std::optional<LinearPlan>& forced,
           bool* requantized);
Status survey(const Context& context, const problem::Linear& problem, LinearSurvey& survey);

}  // namespace narrowcast::matmul
