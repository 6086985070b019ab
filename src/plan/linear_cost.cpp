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
using kernels::sm90::Scaling;
using Kernel = LinearPlan::Kernel;

constexpr double kMemoryRate = 3.0e6;
constexpr double kCacheRate = 7.0e6;

// What bounds a kernel besides its multiprocessors.
double traffic_time(const LinearProblem& problem, const kernels::TileOrder& order) {
  const double a_row = problem.k * (problem.a.bits() / 8.0);
  const double w_row = problem.k * (problem.w[0].bits() / 8.0) * problem.weights();
  const double from_memory = problem.batches * (problem.m * a_row + problem.n * w_row);
  const double from_cache = problem.batches * (a_row * problem.m * order.across + w_row * problem.n * order.down);
  return std::max(from_memory / kMemoryRate, from_cache / kCacheRate);
}

double hopper_time(const LinearProblem& problem, const Candidate& candidate, const DeviceFacts& facts) {
  const LinearPlan& plan = candidate.plan;
  const bool narrow = plan.kernel == Kernel::narrow;
  const kernels::TileOrder order = tile_order(problem, plan);
  const double area = plan.tokens * plan.channels / 16384.0;
  const double steps = ceil_div(ceil_div(problem.k, kStep), narrow ? plan.cluster : 1);
  const double usable = plan.cluster > 2 ? 0.9 : 1;
  const double waves = std::ceil(order.count * plan.cluster / (usable * facts.multiprocessors));
  const double step = std::max(0.33 * area, 0.14 + 0.16 * area);
  const double ending = narrow ? 0.4 + 2.5 * area + (plan.cluster > 1 ? 0.3 : 0) : 0.5 + 0.4 * area;
  return 1 + ending + std::max(waves * (steps * step + ending) - ending, traffic_time(problem, order));
}

double portable_time(const LinearProblem& problem, const LinearPlan& plan, const DeviceFacts& facts) {
  const kernels::TileOrder order = tile_order(problem, plan);
  const double steps = ceil_div(problem.k, problem.a.quantized() ? 128 : 64) * (plan.channels / 128.0);
  return 4 + std::ceil(order.count / (2.0 * facts.multiprocessors)) * (steps + 1) * (plan.tokens > 16 ? 3 : 2);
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

float estimate_microseconds(const LinearProblem& problem, const Candidate& candidate, const DeviceFacts& facts) {
  return static_cast<float>(candidate.plan.kernel == Kernel::portable ? portable_time(problem, candidate.plan, facts) : hopper_time(problem, candidate, facts));
}

}  // namespace narrowcast::plan
