// How long an mma plan takes.
#pragma once

#include "matmul/expected_tiles.hpp"
#include "matmul/mma/family.hpp"

namespace narrowcast::matmul::mma {

// In microseconds, unless a name says otherwise. An area is 128 x 128 values, and a step 64 columns of K.
struct Costs {
  double start;              // once for a launch
  double block;              // for each block that a multiprocessor runs
  double epilogue_by_area;   // likewise
  double step_by_area;       // multiplying
  double step_by_channels;   // decoding 128 of them, for each row of waves
  double step_by_kilobytes;  // from L2
  double step_latency;       // of a copy, which the stages and resident blocks share
  double barrier;            // in each step, unless another block fills the wait
  double reduction;          // the launch that adds the splits
  double reduction_by_megabytes;
};

const Costs& costs_for(const problem::Linear& problem);

double microseconds(const problem::Linear& problem, const Candidate& candidate, const DeviceFacts& facts,
                    const Costs& costs, Routing routing = Routing::uniform);

}  // namespace narrowcast::matmul::mma
