#include "matmul/general/family.hpp"

#include <cmath>

#include "gpu/launch.hpp"
#include "matmul/expected_tiles.hpp"

namespace narrowcast::matmul::general {
namespace {

// These only rank this family's two tiles.
constexpr double kStartMicroseconds = 4;
constexpr double kSmallTileStepMicroseconds = 2;
constexpr double kLargeTileStepMicroseconds = 3;
constexpr double kResidentBlocks = 2;

MmaType mma_type(const problem::Linear& problem, const DeviceFacts& facts) {
  const Format format = problem.a.format;
  if (!problem.multiplies_codes() || format != problem.w[0].format) return MmaType::halves;
  if (format == Format::int8) return MmaType::int8;
  return facts.multiplies(format) ? MmaType::fp8 : MmaType::halves;
}

kernels::general::Args arguments_for(const problem::Linear& problem, const LinearPlan& plan) {
  const auto rows = static_cast<uint32_t>(plan.tokens);
  const uint32_t channels = plan.channels / problem.projections();
  kernels::general::Args args{.problem = problem};
  if (problem.grouped) {
    args.grouped = {problem, rows, channels, rows};
  } else {
    args.schedule = {problem, rows, channels};
  }
  args.grid.blocks = problem.grouped ? args.grouped.limit : args.schedule.count;
  return args;
}

void add_candidates(const problem::Linear& problem, const DeviceFacts& facts, std::vector<Candidate>& all) {
  for (size_t index = 0; index < kInstances.size(); ++index) {
    const Instance& instance = kInstances[index];
    const bool splits_k = instance.channels < 128;
    if (instance.type == mma_type(problem, facts) && !(splits_k && problem.batch_invariant))
      all.push_back({&kFamily, {LinearPlan::Kernel::portable, instance.tokens, instance.channels}, index});
  }
}

double microseconds(const problem::Linear& problem, const Candidate& candidate, const DeviceFacts& facts) {
  const LinearPlan& plan = candidate.plan;
  const double waves =
      std::ceil(ExpectedTiles(problem, plan).count / (kResidentBlocks * facts.multiprocessors));
  const double steps =
      formats::ceil_div(problem.k, problem.multiplies_codes() ? 128 : 64) * (plan.channels / 128.0);
  return kStartMicroseconds +
         waves * (steps + 1) * (plan.tokens > 16 ? kLargeTileStepMicroseconds : kSmallTileStepMicroseconds);
}

Status launch(const Context& context, const DeviceFacts& facts, const problem::Linear& problem,
              const Candidate& candidate) {
  const plan::Launch<kernels::general::Args> planned{.instance = candidate.instance,
                                                     .threads = kernels::general::kThreads,
                                                     .args = arguments_for(problem, candidate.plan)};
  return gpu::launch_all(context, facts, planned, kernel(candidate.instance));
}

}  // namespace

constinit const Family kFamily{.name = "general",
                               .instances = kInstances.size(),
                               .runs_on = [](const DeviceFacts&) { return true; },
                               .add_candidates = add_candidates,
                               .microseconds = microseconds,
                               .weight_layout = [](const Scheme&, bool) { return WeightLayout::plain; },
                               .launch = launch};

}  // namespace narrowcast::matmul::general
