// The family for Hopper, which multiplies by wgmma and loads by TMA. Tuning tables name its persistent
// kernels "wide", and its split-K kernels "narrow".
#pragma once

#include <vector>

#include "matmul/family.hpp"

namespace narrowcast::matmul::sm90 {

extern const Family kFamily;

void add_candidates(const problem::Linear& problem, const DeviceFacts& facts, std::vector<Candidate>& all);

// launch.cpp defines this, or absent.cpp in a build without sm_90a.
Status launch(const Context& context, const DeviceFacts& facts, const problem::Linear& problem,
              const Candidate& candidate);

}  // namespace narrowcast::matmul::sm90
