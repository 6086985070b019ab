#include "matmul/mma/cost.hpp"

#include <algorithm>
#include <cmath>

namespace narrowcast::matmul::mma {
namespace {

constexpr double kSchedulers = 4;  // in a multiprocessor

constexpr Costs kInt32{.start = 2.7,
                       .round = 1.16,
                       .epilogue_by_area = 2.32,
                       .step = 0.069,
                       .step_by_products = 0.009,
                       .step_by_weights = 0.028,
                       .step_by_kilobytes = 0.005,
                       .unhidden_waves = 1.32,
                       .bytes_per_microsecond = 2.33e4,
                       .reduction = 0.405,
                       .reduction_by_megabytes = 0.363};
constexpr Costs kScaled{.start = 2.14,
                        .round = 3.63,
                        .epilogue_by_area = 0.141,
                        .step = 0.0913,
                        .step_by_products = 0.198,
                        .step_by_weights = 0.000784,
                        .step_by_kilobytes = 0,
                        .unhidden_waves = 0.342,
                        .bytes_per_microsecond = 2.48e4,
                        .reduction = 0.536,
                        .reduction_by_megabytes = 0.317};
constexpr Costs kWeightOnly{.start = 1.41,
                            .round = 2.73,
                            .epilogue_by_area = 1.77,
                            .step = 0.039,
                            .step_by_products = 0.087,
                            .step_by_weights = 0.066,
                            .step_by_kilobytes = 0.003,
                            .unhidden_waves = 0.628,
                            .bytes_per_microsecond = 2.58e4,
                            .reduction = 1.33,
                            .reduction_by_megabytes = 0.191};

}  // namespace

const Costs& costs_for(const problem::Linear& problem) {
  const Loop loop = kind_of(problem).loop;
  if (loop == Loop::weight_only) return kWeightOnly;
  return loop == Loop::int32 ? kInt32 : kScaled;
}

double microseconds(const problem::Linear& problem, const Candidate& candidate, const DeviceFacts& facts,
                    const Costs& costs, Routing routing) {
  const Instance& instance = kInstances[candidate.instance];
  const Shape shape = instance.shape_on(matrix_unit_of(facts));
  const int splits = candidate.plan.cluster;
  const ExpectedTiles tiles(problem, candidate.plan, routing);
  const double blocks = std::ceil(tiles.count * splits / facts.multiprocessors);  // on the busiest one
  const size_t fit = facts.shared_bytes_per_multiprocessor / (shared_bytes_of(instance.kind, shape) + 1024);
  const double rounds = std::ceil(blocks / static_cast<double>(std::clamp<size_t>(fit, 1, shape.resident)));

  const double weight_bytes = problem.w[0].bits() / 8.0;
  const double kilobytes =
      shape.step_columns() * (shape.tokens * problem.a.bits() / 8.0 + shape.channels * weight_bytes) / 1024;
  const double weights = shape.wave_channels * shape.slice_columns / 2048.0;
  const double step = costs.step +
                      weights * (costs.step_by_weights + costs.step_by_products * shape.wave_tokens / 32) +
                      costs.step_by_kilobytes * kilobytes / shape.waves();
  const double steps = static_cast<double>(split_columns(problem, shape, splits)) / shape.step_columns();
  const double busy = steps * step * (blocks * shape.waves() / kSchedulers + rounds * costs.unhidden_waves);
  const double memory = tiles.matrices * problem.projections() * problem.n * problem.k * weight_bytes /
                        (costs.bytes_per_microsecond * facts.multiprocessors);
  // The two overlap, but never wholly.
  const double main_loop = std::sqrt(std::hypot(busy * busy, memory * memory));

  const double area = shape.channels * tiles.rows / (128 * 128) * std::sqrt(shape.slices);
  const double megabytes = static_cast<double>(candidate.workspace) / 1e6;
  const double reduction = splits > 1 ? costs.reduction + costs.reduction_by_megabytes * megabytes : 0;
  return costs.start + main_loop + rounds * costs.round + blocks * area * costs.epilogue_by_area + reduction;
}

}  // namespace narrowcast::matmul::mma
