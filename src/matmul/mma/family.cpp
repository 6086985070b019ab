#include "matmul/mma/family.hpp"

#include "gpu/launch.hpp"
#include "matmul/mma/cost.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::matmul::mma {
namespace {

using kernels::mma::Args;

double fitted_microseconds(const problem::Linear& problem, const Candidate& candidate,
                           const DeviceFacts& facts) {
  return over_routings(problem, [&](Routing routing) {
    return microseconds(problem, candidate, facts, costs_for(problem), routing);
  });
}

WeightLayout weight_layout(const Scheme& scheme, bool has_offset) {
  const Decoding decoding = decoding_for(scheme.format, scheme.block.columns,
                                         formats::scale_dtype(scheme.scale_format), has_offset);
  return decoding == Decoding::none ? WeightLayout::plain : WeightLayout::panels;
}

// Blocks that start early go wherever there is room, so some multiprocessors would get two and others none.
// With this much shared memory, none gets more than its share.
uint32_t bytes_against_crowding(uint64_t blocks, const DeviceFacts& facts) {
  const int64_t each = formats::ceil_div(static_cast<int64_t>(blocks), facts.multiprocessors);
  return facts.dependent_launch && each <= 4 ? facts.shared_bytes_per_multiprocessor / (each + 1) : 0;
}

Status launch(const Context& context, const DeviceFacts& facts, const problem::Linear& problem,
              const Candidate& candidate) {
  const Instance& instance = kInstances[candidate.instance];
  const Shape shape = instance.shape_on(matrix_unit_of(facts));
  const auto splits = static_cast<uint32_t>(candidate.plan.cluster);
  plan::Launch<Args> planned{
      .instance = candidate.instance,
      .threads = shape.waves() * facts.wave_size,
      .args = {.split_columns = split_columns(problem, shape, candidate.plan.cluster), .problem = problem},
      .shared_bytes = kernels::mma::SharedLayout(instance.kind, shape).bytes};
  Args& args = planned.args;
  const uint32_t channels = shape.channels / problem.projections();
  if (problem.grouped) {
    args.grouped = {problem, shape.tokens, channels, shape.tokens};
  } else {
    args.schedule = {problem, shape.tokens, channels};
  }
  args.grid.blocks = problem.grouped ? args.grouped.limit : args.schedule.count * splits;
  planned.shared_bytes = std::max(planned.shared_bytes, bytes_against_crowding(args.grid.blocks, facts));
  if (splits == 1) return gpu::launch_all(context, facts, planned, kernel(candidate.instance));

  std::byte* memory = context.workspace.data();
  args.partial = {.data = reinterpret_cast<float*>(memory + -reinterpret_cast<uintptr_t>(memory) % 16),
                  .splits = splits,
                  .rows = problem.batches * problem.m,
                  .pitch = static_cast<uint32_t>(formats::round_up(problem.n, 4))};
  NC_RETURN_IF_ERROR(gpu::launch_all(context, facts, planned, kernel(candidate.instance)));
  args.schedule = {problem, kernels::mma::kReduceTokens,
                   kernels::mma::kReduceChannels / problem.projections()};
  args.grid.blocks = args.schedule.count;
  planned.threads = kernels::mma::kReduceThreads;
  planned.shared_bytes = 0;
  return gpu::launch_all(context, facts, planned, reduce_kernel());
}

}  // namespace

constinit const Family kFamily{
    .name = "mma",
    .instances = kInstances.size(),
    .runs_on = [](const DeviceFacts& facts) { return matrix_unit_of(facts) != MatrixUnit::none; },
    .add_candidates = add_candidates,
    .microseconds = fitted_microseconds,
    .weight_layout = weight_layout,
    .launch = launch,
    .why_not = why_not,
    .most_splits = kernels::mma::kMostSplits};

}  // namespace narrowcast::matmul::mma
