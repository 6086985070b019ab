// What the tests of matmul plans share.
#pragma once

#include <vector>

#include "matmul/planner.hpp"
#include "support/made_up.hpp"

namespace narrowcast::test {

using support::kA100;
using support::kH100;
using support::kMi300;
using support::MadeUpProduct;

inline std::vector<matmul::Candidate> candidates_on(const DeviceFacts& facts,
                                                    const problem::Linear& problem) {
  return matmul::candidates(problem, facts, matmul::usable_families(facts, {}));
}

// Pairs of schemes that Hopper has tuned kernels for.
inline std::vector<MadeUpProduct> usual_products() {
  using namespace presets;
  return {{fp8_token, fp8_token},
          {fp8_group128, fp8_block128},
          {int8_token, int8_token},
          {{}, int4_group128},
          {{}, mxfp4},
          {{}, nvfp4},
          {{}, fp8_token}};
}

}  // namespace narrowcast::test
