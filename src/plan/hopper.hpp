#pragma once

#include <vector>

#include "narrowcast/plan/linear.hpp"

namespace narrowcast::plan {

void add_hopper_candidates(const formats::LinearProblem& problem, std::vector<Candidate>& all);

}  // namespace narrowcast::plan
