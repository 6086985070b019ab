// The sm90 family's cost model. bench/sm90/fit_costs.cpp fits its constants to measured times.
#pragma once

#include "matmul/expected_tiles.hpp"
#include "matmul/family.hpp"

namespace narrowcast::matmul::sm90 {

// Microseconds on an H100, unless stated. A tile's sizes count in 128s, and a step is 128 of K.
struct Costs {
  double step_by_area = 0;  // a step takes these three, times the tile's area, channels and live tokens
  double split_k_step_by_area = 0;  // in its place, for a dense split-K kernel
  double step_by_channels = 0;
  double step_by_tokens = 0;
  double step_by_zero_rows = 0;  // and this for the rows past the edge, which TMA is slow to fill
  double step_latency = 0;       // which a second block on the multiprocessor hides
  double lone_step_latency = 0;  // more, for a block with one warpgroup of consumers
  double start = 0;
  double persistent_start = 0;  // on top of `start`
  double pairing = 0;           // more, for persistent blocks in pairs
  double persistent_epilogue_by_area = 0;
  double split_k_epilogue_by_area = 0;
  double reduction = 0;  // of a cluster's partial sums
  double crowding = 0;   // where split-K blocks outnumber the multiprocessors
  double unsplit = 0;    // small blocks may land two on a multiprocessor while others have none
  double oversize = 1;   // a factor, for a split-K tile that its tokens do not half fill
  double l2_bytes_per_microsecond = 0;
  double idle_by_repeats = 0;  // a share of the time of a grouped product's tiles that read weights again
};

// There is a set for 8-bit operands with block scales and without, for 4-bit weights, for 8-bit weights, and
// for FP8 tokens by 4-bit weights. In grouped products, one set serves all weight-only kernels.
const Costs& costs_for(const problem::Linear& problem);

double microseconds(const problem::Linear& problem, const Candidate& candidate, const DeviceFacts& facts,
                    const Costs& costs, Routing routing = Routing::uniform);

}  // namespace narrowcast::matmul::sm90
