#include "matmul/sm90/cost.hpp"

#include <algorithm>
#include <cmath>

#include "matmul/sm90/arguments.hpp"

namespace narrowcast::matmul::sm90 {
namespace {

using formats::ceil_div;
using kernels::sm90::kStep;

constexpr double kMemoryBytesPerMicrosecond = 3.0e6;

constexpr Costs kEightBits{.step_by_area = 0.212,
                           .split_k_step_by_area = 0.253,
                           .step_by_channels = 0.0438,
                           .step_by_tokens = 0.00378,
                           .step_by_zero_rows = 0.34,
                           .step_latency = 0.14,
                           .start = 1.09,
                           .persistent_start = 0.623,
                           .pairing = 0.101,
                           .persistent_epilogue_by_area = 1.75,
                           .split_k_epilogue_by_area = 4.78,
                           .reduction = 0.657,
                           .crowding = 0.666,
                           .unsplit = 1.3,
                           .oversize = 1.07,
                           .l2_bytes_per_microsecond = 1.7e7};
constexpr Costs kScaledEightBits{.step_by_area = 0.185,
                                 .split_k_step_by_area = 0.128,
                                 .step_by_channels = 0.0569,
                                 .step_by_tokens = 0.0538,
                                 .step_by_zero_rows = 0.34,
                                 .step_latency = 0.14,
                                 .start = 1.5,
                                 .persistent_start = 0.609,
                                 .pairing = 0.257,
                                 .persistent_epilogue_by_area = 1.37,
                                 .split_k_epilogue_by_area = 8.62,
                                 .reduction = 0.0991,
                                 .crowding = 0.79,
                                 .unsplit = 1.3,
                                 .oversize = 1.15,
                                 .l2_bytes_per_microsecond = 1.29e7};
constexpr Costs kFourBitWeights{.step_by_area = 0.53,
                                .split_k_step_by_area = 0.469,
                                .step_by_channels = 0.141,
                                .step_by_zero_rows = 0.194,
                                .step_latency = 0.0367,
                                .lone_step_latency = 0.0685,
                                .start = 2.45,
                                .pairing = 0.0146,
                                .persistent_epilogue_by_area = 0.629,
                                .split_k_epilogue_by_area = 5.85,
                                .reduction = 0.171,
                                .crowding = 0.0266,
                                .unsplit = 0.091,
                                .oversize = 1.06,
                                .l2_bytes_per_microsecond = 1.41e7};
constexpr Costs kEightBitWeights{.step_by_area = 0.337,
                                 .split_k_step_by_area = 0.0883,
                                 .step_by_channels = 0.34,
                                 .step_by_tokens = 0.111,
                                 .step_by_zero_rows = 0.225,
                                 .step_latency = 0.00522,
                                 .lone_step_latency = 0.0435,
                                 .start = 2.37,
                                 .pairing = 0.0108,
                                 .persistent_epilogue_by_area = 1.33,
                                 .split_k_epilogue_by_area = 5.99,
                                 .reduction = 0.232,
                                 .unsplit = 0.241,
                                 .oversize = 1.11,
                                 .l2_bytes_per_microsecond = 1.62e7};
constexpr Costs kFp8ByFourBits{.step_by_area = 0.347,
                               .split_k_step_by_area = 0.407,
                               .step_by_channels = 0.0852,
                               .step_by_tokens = 0.00565,
                               .step_by_zero_rows = 0.5,
                               .step_latency = 0.0375,
                               .lone_step_latency = 0.0778,
                               .start = 2.9,
                               .pairing = 0.0114,
                               .persistent_epilogue_by_area = 1.7,
                               .split_k_epilogue_by_area = 3.21,
                               .reduction = 0.104,
                               .crowding = 0.566,
                               .unsplit = 0.113,
                               .oversize = 1.03,
                               .l2_bytes_per_microsecond = 1.34e7};
constexpr Costs kGroupedFp8ByFourBits{.step_by_area = 0.3,
                                      .step_by_channels = 0.22,
                                      .step_latency = 0.1,
                                      .start = 4,
                                      .persistent_start = 1.1,
                                      .persistent_epilogue_by_area = 0.35,
                                      .split_k_epilogue_by_area = 2.6,
                                      .reduction = 2.4,
                                      .idle_by_repeats = 0.1};
constexpr Costs kGroupedEightBits{.step_by_area = 0.13,
                                  .step_by_channels = 0.34,
                                  .start = 5.6,
                                  .persistent_start = 1.8,
                                  .persistent_epilogue_by_area = 0.07,
                                  .split_k_epilogue_by_area = 1.9,
                                  .reduction = 2.8,
                                  .idle_by_repeats = 0.6};
constexpr Costs kGroupedWeights{.step_by_area = 0.53,
                                .step_by_channels = 0.22,
                                .step_latency = 0.16,
                                .start = 4,
                                .persistent_start = 1.1,
                                .persistent_epilogue_by_area = 0.35,
                                .split_k_epilogue_by_area = 2.6,
                                .reduction = 2.4,
                                .idle_by_repeats = 0.1};

// The largest, and a little more where another comes close.
double soft_maximum(double a, double b, double c) {
  const auto eighth_power = [](double x) { return x * x * (x * x) * (x * x * (x * x)); };
  return std::sqrt(std::sqrt(std::sqrt(eighth_power(a) + eighth_power(b) + eighth_power(c))));
}

// Of the cache, that a step of one row touches.
double lines(const problem::Operand& operand) {
  return operand.prepacked() || operand.data.row_bytes % kStep == 0 ? 1 : 2;
}

double dense_microseconds(const problem::Linear& problem, const Candidate& candidate,
                          const DeviceFacts& facts, const Costs& costs) {
  const LinearPlan& plan = candidate.plan;
  const Instance& instance = kInstances[candidate.instance];
  const bool split_k = instance.split_k;
  const kernels::DenseSchedule schedule = schedule_of(problem, instance, plan.cluster);

  // The busiest multiprocessor has this many blocks, or tiles. Small blocks run two at a time.
  const double blocks = std::ceil(static_cast<double>(schedule.count) * plan.cluster /
                                  usable_multiprocessors(plan.cluster, facts));
  const double rounds = split_k && plan.tokens <= 32 ? std::ceil(blocks / 2) : blocks;
  const uint32_t depth = std::max(instance.depth(), kStep);
  const double steps =
      static_cast<double>(ceil_div(ceil_div(problem.k, depth), split_k ? plan.cluster : 1) * depth) / kStep;

  const double tokens = plan.tokens / 128.0;
  const double channels = plan.channels / 128.0;
  const double live_tokens = std::min(tokens, problem.m / 128.0);
  const bool fills_zeros = schedule.down > 1 || (!split_k && plan.cluster > 1);
  const double zero_rows =
      fills_zeros ? tokens - problem.m / 128.0 / formats::larger<int64_t>(ceil_div(problem.m, plan.tokens), 1)
                  : 0;
  const double by_area = split_k ? costs.split_k_step_by_area : costs.step_by_area;
  const double step = (by_area * tokens + costs.step_by_channels) * channels +
                      costs.step_by_tokens * live_tokens + costs.step_by_zero_rows * zero_rows;
  // One warpgroup alone has no other's MMAs to hide its own waits behind.
  const int rows_of_mma = split_k || instance.weight_only() ? plan.channels : plan.tokens;
  // Where K may not be split, a split-K block's warpgroups wait together, and only another block hides that.
  const bool lone = split_k && problem.batch_invariant ? blocks == 1 : rows_of_mma * instance.k_slices <= 64;
  const double latency = costs.step_latency + (lone ? costs.lone_step_latency : 0);
  const double epilogue = split_k ? costs.split_k_epilogue_by_area * live_tokens * channels +
                                        (plan.cluster > 1 ? costs.reduction : 0)
                                  : costs.persistent_epilogue_by_area * tokens * channels;
  const double work = steps * (blocks * step + rounds * latency) + (blocks - 1) * epilogue +
                      (split_k ? (rounds - 1) * costs.start : 0);

  const double a_bytes = static_cast<double>(problem.batches) * problem.m * problem.k * problem.a.bits() / 8;
  const double w_bytes = static_cast<double>(problem.batches) * problem.projections() * problem.n *
                         problem.k * problem.w[0].bits() / 8;
  const double time = costs.start + epilogue +
                      soft_maximum(work, (a_bytes + w_bytes) / kMemoryBytesPerMicrosecond,
                                   (a_bytes * lines(problem.a) * schedule.across +
                                    w_bytes * lines(problem.w[0]) * schedule.down) /
                                       costs.l2_bytes_per_microsecond);
  if (!split_k) return time + costs.persistent_start + (plan.cluster > 1 ? costs.pairing : 0);
  const double unsplit = plan.tokens <= 32 && plan.cluster == 1 ? costs.unsplit : 0;
  const bool oversize = plan.tokens > 16 && 2.0 * problem.m <= plan.tokens;
  return (time + (blocks > 1 ? costs.crowding : unsplit)) * (oversize ? costs.oversize : 1);
}

double grouped_microseconds(const problem::Linear& problem, const Candidate& candidate,
                            const DeviceFacts& facts, const Costs& costs, Routing routing) {
  const LinearPlan& plan = candidate.plan;
  const Instance& instance = kInstances[candidate.instance];
  const ExpectedTiles tiles(problem, plan, routing);
  const double blocks = std::ceil(tiles.count * plan.cluster / usable_multiprocessors(plan.cluster, facts));
  const double rounds = instance.split_k ? std::ceil(blocks / 2) : blocks;
  const auto steps = static_cast<double>(ceil_div(ceil_div(problem.k, kStep), plan.cluster));

  // The MMAs take the live rows in whole granules, and at least a quarter of the tile.
  const double granule = 1 << grouped_schedule_of(problem, instance).log2_granule;
  const double tokens = std::clamp<double>(tiles.rows + granule / 2, plan.tokens / 4.0, plan.tokens) / 128;
  const double channels = plan.channels / 128.0;
  const double step = (costs.step_by_area * tokens + costs.step_by_channels) * channels;
  const double by_area =
      instance.split_k ? costs.split_k_epilogue_by_area : costs.persistent_epilogue_by_area;
  // Where clusters split K, each round of blocks is launched anew.
  const double work =
      steps * (blocks * step + rounds * costs.step_latency) +
      blocks * (by_area * tokens * channels + (instance.split_k ? 0 : costs.persistent_start)) +
      (plan.cluster > 1 ? rounds * costs.reduction : 0);
  const double bytes =
      tiles.matrices * problem.projections() * problem.n * problem.k * problem.w[0].bits() / 8;
  // Memory idles while a segment's further tiles read its weights from the cache.
  const double idle = costs.idle_by_repeats * work * (1 - 1 / tiles.down);
  return costs.start + soft_maximum(work, bytes / kMemoryBytesPerMicrosecond + idle, 0);
}

}  // namespace

const Costs& costs_for(const problem::Linear& problem) {
  const bool prepacked = problem.w[0].prepacked();
  if (prepacked && problem.a.quantized()) return problem.grouped ? kGroupedFp8ByFourBits : kFp8ByFourBits;
  if (problem.grouped) return prepacked ? kGroupedWeights : kGroupedEightBits;
  if (!prepacked) return problem.blockwise() ? kScaledEightBits : kEightBits;
  return problem.w[0].bits() == 4 ? kFourBitWeights : kEightBitWeights;
}

double microseconds(const problem::Linear& problem, const Candidate& candidate, const DeviceFacts& facts,
                    const Costs& costs, Routing routing) {
  return problem.grouped ? grouped_microseconds(problem, candidate, facts, costs, routing)
                         : dense_microseconds(problem, candidate, facts, costs);
}

}  // namespace narrowcast::matmul::sm90
