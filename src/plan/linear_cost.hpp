#pragma once

#include "narrowcast/plan/linear.hpp"

namespace narrowcast::plan {

// The tiles of a plan, or a wide plan's pairs of them.
kernels::TileOrder tile_order(const formats::LinearProblem& problem, const LinearPlan& plan);

float estimate_microseconds(const formats::LinearProblem& problem, const Candidate& candidate,
                            const DeviceFacts& facts);

}  // namespace narrowcast::plan
