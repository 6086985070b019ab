#include "matmul/mma/cost.hpp"

#include <algorithm>
#include <cmath>

namespace narrowcast::matmul::mma {
namespace {

// Each multiprocessor's share of memory's bandwidth, which differs little between cards.
constexpr double kBytesPerMicrosecond = 22e3;

constexpr Costs kEightBit{.start = 2,
                          .block = 0.2,
                          .epilogue_by_area = 1,
                          .step_by_area = 0.2,
                          .step_by_channels = 0,
                          .step_by_kilobytes = 0.01,
                          .step_latency = 0.7,
                          .barrier = 0.05,
                          .reduction = 1.8,
                          .reduction_by_megabytes = 0.4};
constexpr Costs kWeightOnly{.start = 2,
                            .block = 0.2,
                            .epilogue_by_area = 1,
                            .step_by_area = 0.4,
                            .step_by_channels = 0.07,
                            .step_by_kilobytes = 0.01,
                            .step_latency = 0.7,
                            .barrier = 0.05,
                            .reduction = 1.8,
                            .reduction_by_megabytes = 0.4};

}  // namespace

const Costs& costs_for(const problem::Linear& problem) {
  return problem.a.quantized() ? kEightBit : kWeightOnly;
}

double microseconds(const problem::Linear& problem, const Candidate& candidate, const DeviceFacts& facts,
                    const Costs& costs, Routing routing) {
  const Instance& instance = kInstances[candidate.instance];
  const Shape shape = instance.shape_on(matrix_unit_of(facts));
  const int splits = candidate.plan.cluster;
  const ExpectedTiles tiles(problem, candidate.plan, routing);
  const double blocks =
      std::ceil(tiles.count * splits / facts.multiprocessors);  // on the busiest multiprocessor
  const size_t fit = facts.shared_bytes_per_multiprocessor / (shared_bytes_of(instance.kind, shape) + 1024);
  const double resident = std::min<double>(blocks, std::clamp<size_t>(fit, 1, shape.resident));

  const double columns = split_columns(problem, shape, splits);
  const double steps = columns / shape.step_columns();
  const double weight_bytes = problem.w[0].bits() / 8.0;
  const double kilobytes =
      columns * (tiles.rows * problem.a.bits() / 8 + shape.channels * weight_bytes) / 1024;
  const double channels = shape.channels / 128.0;
  const double tokens = shape.tokens;
  const double work = columns / 64 * channels * tokens *
                          (costs.step_by_area / 128 + costs.step_by_channels / shape.wave_tokens) +
                      kilobytes * costs.step_by_kilobytes;
  const double busy = blocks * (work + steps * costs.barrier / resident);
  const double waiting = std::ceil(blocks / resident) * steps * costs.step_latency / (shape.stages - 1);
  const double memory = tiles.matrices * problem.projections() * problem.n * problem.k * weight_bytes /
                        (kBytesPerMicrosecond * facts.multiprocessors);
  // The three overlap, but never wholly.
  const auto fourth = [](double time) { return time * time * time * time; };
  const double main_loop = std::sqrt(std::sqrt(fourth(busy) + fourth(waiting) + fourth(memory)));
  const double ends = blocks * (costs.block + costs.epilogue_by_area * channels * tiles.rows / 128);
  const double reduction =
      costs.reduction + costs.reduction_by_megabytes * static_cast<double>(candidate.workspace) / 1e6;
  return costs.start + main_loop + ends + (splits > 1 ? reduction : 0);
}

}  // namespace narrowcast::matmul::mma
