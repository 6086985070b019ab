// Prints the constants for src/matmul/sm90/cost.cpp:
//
//   narrowcast-bench --ops=products,experts --plans=all | narrowcast-fit-sm90
#include "bench/fit_costs.hpp"

#include "matmul/sm90/cost.hpp"
#include "matmul/sm90/family.hpp"

namespace {

struct Model {
  using Costs = narrowcast::matmul::sm90::Costs;
  static constexpr const narrowcast::matmul::Family& kFamily = narrowcast::matmul::sm90::kFamily;
  static constexpr auto kCostsFor = narrowcast::matmul::sm90::costs_for;
  static constexpr std::array kFields{NC_FIELD(step_by_area),
                                      NC_FIELD(split_k_step_by_area),
                                      NC_FIELD(step_by_channels),
                                      NC_FIELD(step_by_tokens),
                                      NC_FIELD(step_by_zero_rows),
                                      NC_FIELD(step_latency),
                                      NC_FIELD(lone_step_latency),
                                      NC_FIELD(start),
                                      NC_FIELD(persistent_start),
                                      NC_FIELD(pairing),
                                      NC_FIELD(persistent_epilogue_by_area),
                                      NC_FIELD(split_k_epilogue_by_area),
                                      NC_FIELD(reduction),
                                      NC_FIELD(crowding),
                                      NC_FIELD(unsplit),
                                      NC_FIELD(oversize),
                                      NC_FIELD(l2_bytes_per_microsecond),
                                      NC_FIELD(idle_by_repeats)};
};

}  // namespace

int main() { return narrowcast::bench::fit_costs<Model>(); }
