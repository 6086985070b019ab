#include "plan/linear_cost.hpp"

#include <algorithm>

#include "narrowcast/plan/linear_instances.hpp"

namespace narrowcast::plan {

using formats::ceil_div;
using Kernel = LinearPlan::Kernel;

kernels::TileOrder tile_order(const formats::LinearProblem& problem, const LinearPlan& plan) {
  kernels::TileOrder order;
  order.tokens = plan.tokens;
  order.channels = plan.channels / problem.weights() * (plan.kernel == Kernel::wide ? plan.cluster : 1);
  order.down = ceil_div(problem.m, order.tokens);
  order.across = ceil_div(problem.n, order.channels);
  order.band = std::min(order.down, 2048 / order.tokens);
  order.count = problem.batches * order.down * order.across;
  return order;
}

float estimate_microseconds(const formats::LinearProblem& problem, const Candidate& candidate,
                            const DeviceFacts& facts) {
  const LinearPlan& plan = candidate.plan;
  const double waves = ceil_div(tile_order(problem, plan).count * plan.cluster, facts.multiprocessors);
  const double steps = ceil_div(problem.k, 128) / (plan.kernel == Kernel::narrow ? plan.cluster : 1.0);
  return waves * (steps * (plan.tokens + plan.channels) * 0.002 + 2) * (plan.kernel == Kernel::portable ? 10 : 1);
}

}  // namespace narrowcast::plan
