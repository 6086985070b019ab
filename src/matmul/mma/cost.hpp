// The mma family's cost model. bench/mma/fit_costs.cpp fits its constants to measured times.
#pragma once

#include "matmul/expected_tiles.hpp"
#include "matmul/mma/family.hpp"

namespace narrowcast::matmul::mma {

// Microseconds on an H100, unless stated.
struct Costs {
  double start = 0;
  double round = 0;             // the first copy and last store of the blocks that are resident together
  double epilogue_by_area = 0;  // for 128 x 128 values
  double step = 0;              // a wave's step takes this, and the next three
  double step_by_products = 0;  // for 2^16 of them
  double step_by_weights = 0;   // for 2^11
  double step_by_kilobytes = 0;
  double unhidden_waves = 0;         // the latency that a scheduler cannot hide, counted in waves
  double bytes_per_microsecond = 0;  // from memory, for each multiprocessor
  double reduction = 0;              // the launch that adds the splits
  double reduction_by_megabytes = 0;
};

// Each main loop has a set.
const Costs& costs_for(const problem::Linear& problem);

double microseconds(const problem::Linear& problem, const Candidate& candidate, const DeviceFacts& facts,
                    const Costs& costs, Routing routing = Routing::uniform);

}  // namespace narrowcast::matmul::mma
