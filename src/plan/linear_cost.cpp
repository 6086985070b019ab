// The cost model. Its constants are microseconds and bytes on an H100, fitted so that it picks good plans.
#include "plan/linear_cost.hpp"

#include <algorithm>
#include <cmath>

#include "narrowcast/plan/linear_instances.hpp"

namespace narrowcast::plan {
namespace {

using formats::ceil_div;
using formats::LinearProblem;
using kernels::sm90::kStep;
using Kernel = LinearPlan::Kernel;

constexpr double kMemoryRate = 3.0e6;

// A tile's sizes count in 128s, and its steps in 128s of K.
struct Costs {
  double step_by_area;
  double step_by_channels;
  double step_by_tokens;
  double step_latency;  // which a second block on the multiprocessor hides
  double start;
  double narrow_end_by_area;
  double wide_end_by_area;
  double split;
  double cache_rate;
  double step_by_zero_rows;  // which TMA is slow to fill
  double crowding;
  double wide_start;
  double unsplit = 0;   // small blocks may land two on a multiprocessor while others have none
  double oversize = 1;  // a factor, for a narrow tile that its tokens do not half fill
};

constexpr Costs kEightBits{0.22, 0.015, 0.023, 0.14, 2.4, 7.1, 2.7, 0.3, 6.1e6, 0.34, 0.41, 0.11, 1.3, 1.1};
constexpr Costs kFourBitWeights{0.53, 0.19, 0, 0.036, 3.5, 5.9, 3.1, 0, 9.4e6, 0.98, 0.23, 0};
constexpr Costs kEightBitWeights{0.32, 0.34, 0.028, 0, 4.4, 8.0, 6.3, 0, 7.2e6, 0.85, 0.02, 0};

// The largest, and a little more where another comes close.
double soft_maximum(double a, double b, double c) {
  const auto eighth_power = [](double x) { return x * x * (x * x) * (x * x * (x * x)); };
  return std::sqrt(std::sqrt(std::sqrt(eighth_power(a) + eighth_power(b) + eighth_power(c))));
}

double hopper_time(const LinearProblem& problem, const Candidate& candidate, const DeviceFacts& facts) {
  const LinearPlan& plan = candidate.plan;
  const Costs& weight_only = problem.w[0].bits() == 4 ? kFourBitWeights : kEightBitWeights;
  const Costs& costs = problem.a.quantized() ? kEightBits : weight_only;
  const bool narrow = plan.kernel == Kernel::narrow;
  const kernels::TileOrder order = tile_order(problem, plan);

  // A cluster lies within one GPC, so large ones leave multiprocessors idle.
  const double usable =
      facts.multiprocessors * (1 - (plan.cluster > 2 ? 0.09 : 0) - (plan.cluster > 4 ? 0.09 : 0));
  const double blocks =
      std::ceil(static_cast<double>(order.count) * plan.cluster / usable);  // on the busiest
  const double rounds = narrow && plan.tokens <= 32 ? std::ceil(blocks / 2) : blocks;
  const uint32_t depth = std::max(kHopperInstances[candidate.instance].depth(), kStep);
  const double steps =
      static_cast<double>(ceil_div(ceil_div(problem.k, depth), narrow ? plan.cluster : 1) * depth) / kStep;

  const double tokens = plan.tokens / 128.0;
  const double channels = plan.channels / 128.0;
  const double live_tokens = std::min(tokens, problem.m / 128.0);
  const bool fills_zeros = order.down > 1 || (!narrow && plan.cluster == 2);
  const double zero_rows = fills_zeros ? tokens - problem.m / 128.0 / order.down : 0;
  const double step = (costs.step_by_area * tokens + costs.step_by_channels) * channels +
                      costs.step_by_tokens * live_tokens + costs.step_by_zero_rows * zero_rows;
  const double end =
      narrow ? costs.narrow_end_by_area * live_tokens * channels + (plan.cluster > 1 ? costs.split : 0)
             : costs.wide_end_by_area * tokens * channels;
  const double work = steps * (blocks * step + rounds * costs.step_latency) + (blocks - 1) * end +
                      (narrow ? (rounds - 1) * costs.start : 0);

  const double a_bytes = static_cast<double>(problem.batches) * problem.m * problem.k * problem.a.bits() / 8;
  const double w_bytes = static_cast<double>(problem.batches) * problem.weights() * problem.n * problem.k *
                         problem.w[0].bits() / 8;
  const double time = costs.start + end +
                      soft_maximum(work, (a_bytes + w_bytes) / kMemoryRate,
                                   (a_bytes * order.across + w_bytes * order.down) / costs.cache_rate);
  if (!narrow) return time + costs.wide_start;
  const double unsplit = plan.tokens <= 32 && plan.cluster == 1 ? costs.unsplit : 0;
  const bool oversize = plan.tokens > 16 && 2.0 * problem.m <= plan.tokens;
  return (time + (blocks > 1 ? costs.crowding : unsplit)) * (oversize ? costs.oversize : 1);
}

double portable_time(const LinearProblem& problem, const LinearPlan& plan, const DeviceFacts& facts) {
  const kernels::TileOrder order = tile_order(problem, plan);
  const double steps = ceil_div(problem.k, problem.a.quantized() ? 128 : 64) * (plan.channels / 128.0);
  return 4 +
         std::ceil(order.count / (2.0 * facts.multiprocessors)) * (steps + 1) * (plan.tokens > 16 ? 3 : 2);
}

}  // namespace

kernels::TileOrder tile_order(const LinearProblem& problem, const LinearPlan& plan) {
  kernels::TileOrder order;
  order.tokens = plan.tokens;
  order.channels = plan.channels / problem.weights() * (plan.kernel == Kernel::wide ? plan.cluster : 1);
  order.down = ceil_div(problem.m, order.tokens);
  order.across = ceil_div(problem.n, order.channels);
  order.band = std::min(order.down, 2048 / order.tokens);
  order.count = problem.batches * order.down * order.across;
  return order;
}

float estimate_microseconds(const LinearProblem& problem, const Candidate& candidate,
                            const DeviceFacts& facts) {
  if (candidate.plan.kernel != Kernel::portable)
    return static_cast<float>(hopper_time(problem, candidate, facts));
  return static_cast<float>(portable_time(problem, candidate.plan, facts));
}

}  // namespace narrowcast::plan
