// Prints the constants for src/matmul/mma/cost.cpp:
//
//   narrowcast-bench --ops=products,experts --plans=all | narrowcast-fit-mma
#include "bench/fit_costs.hpp"

#include "matmul/mma/cost.hpp"
#include "matmul/mma/family.hpp"

namespace {

struct Model {
  using Costs = narrowcast::matmul::mma::Costs;
  static constexpr const narrowcast::matmul::Family& kFamily = narrowcast::matmul::mma::kFamily;
  static constexpr auto kCostsFor = narrowcast::matmul::mma::costs_for;
  static constexpr std::array kFields{NC_FIELD(start),
                                      NC_FIELD(round),
                                      NC_FIELD(epilogue_by_area),
                                      NC_FIELD(step),
                                      NC_FIELD(step_by_products),
                                      NC_FIELD(step_by_weights),
                                      NC_FIELD(step_by_kilobytes),
                                      NC_FIELD(unhidden_waves),
                                      NC_FIELD(bytes_per_microsecond),
                                      NC_FIELD(reduction),
                                      NC_FIELD(reduction_by_megabytes)};
};

}  // namespace

int main() { return narrowcast::bench::fit_costs<Model>(); }
