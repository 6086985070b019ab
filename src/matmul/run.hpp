// Runs a checked product on a GPU, by the families that the device has and the environment allows.
#pragma once

#include <optional>

#include "matmul/planner.hpp"
#include "narrowcast/linear.hpp"

namespace narrowcast::matmul {

// Fails if NARROWCAST_DISABLE names something that cannot be switched off.
Status families_in_use(const DeviceFacts& facts, FamilySet& usable);

bool uses_library(const DeviceFacts& facts);

void set_warning_handler(WarningHandler handler);

// What the device's first family can use for an output of this size, with a gate or without.
size_t split_workspace_size(Device device, uint64_t rows, int64_t n);

// Whether a faster family than the general one takes a product on this GPU.
bool is_tuned(Device device, const problem::Linear& problem);

// A plan that needs more workspace than the context has is passed over. `requantized`, if given, gets whether
// the plan wrote `problem.requantized`.
Status run(const Context& context, const problem::Linear& problem, const std::optional<LinearPlan>& forced,
           bool* requantized);
Status survey(const Context& context, const problem::Linear& problem, LinearSurvey& survey);

}  // namespace narrowcast::matmul
