#include "narrowcast/plan/experts.hpp"

#include <algorithm>

namespace narrowcast::plan {
namespace {

using formats::ceil_div;
using kernels::ExpertKernel;

template <class Args>
Launch<Args> launch_of(ExpertKernel kernel, int64_t blocks, int64_t threads, Args args) {
  args.grid.blocks = blocks;
  return {static_cast<size_t>(kernel), static_cast<uint32_t>(threads), args};
}

bool has_whole_vectors(const problem::Matrix& matrix) {
  return (reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_bytes) % 16 == 0;
}

}  // namespace

Launch<kernels::RouteArgs> make(const problem::Route& problem, const DeviceFacts& facts) {
  return launch_of(ExpertKernel::route, problem.k == 0 ? 0 : problem.tokens, facts.wave_size,
                   kernels::RouteArgs{.problem = problem});
}

Launch<kernels::SortArgs> make(const problem::Sort& problem, const DeviceFacts& facts) {
  // A thread has eight loads in flight, and all the blocks should be resident at once.
  const int64_t blocks = int64_t{problem.routing.experts} + 1;
  const int64_t resident_threads = facts.threads_per_multiprocessor / ceil_div(blocks, facts.multiprocessors);
  const int64_t threads =
      std::min(ceil_div(problem.slots, 8), std::clamp<int64_t>(resident_threads, 256, 1024));
  const int64_t waves = std::max<int64_t>(threads / facts.wave_size, 1);
  return launch_of(ExpertKernel::sort, blocks, waves * facts.wave_size,
                   kernels::SortArgs{.problem = problem,
                                     .slots_per_token = formats::IndexDivisor(problem.k),
                                     .slots_per_wave = static_cast<uint32_t>(formats::round_up(
                                         ceil_div(problem.slots, waves), facts.wave_size))});
}

Launch<kernels::SpreadArgs> make(const problem::Spread& problem, const DeviceFacts& facts) {
  const int64_t threads = formats::round_up(ceil_div(problem.halves, 8), facts.wave_size);
  return launch_of(ExpertKernel::spread_tokens, int64_t{problem.slots.tokens} * problem.slots.k,
                   std::clamp<int64_t>(threads, facts.wave_size, 256),
                   kernels::SpreadArgs{.problem = problem});
}

Launch<kernels::CombineArgs> make(const problem::Combine& problem, const DeviceFacts& /*facts*/) {
  const bool vectors = problem.rows_dtype == problem.out_dtype && size_of(problem.out_dtype) == 2 &&
                       problem.columns % kernels::kCombineWidth == 0 && has_whole_vectors(problem.rows) &&
                       has_whole_vectors(problem.out);
  const ExpertKernel tuned =
      problem.out_dtype == DType::bf16 ? ExpertKernel::combine_bf16 : ExpertKernel::combine_fp16;
  const uint32_t threads = vectors ? problem.columns / kernels::kCombineWidth : problem.columns;
  return launch_of(
      vectors ? tuned : ExpertKernel::combine_any,
      ceil_div(int64_t{problem.slots.tokens} * threads, kernels::kCombineThreads), kernels::kCombineThreads,
      kernels::CombineArgs{.problem = problem, .threads_per_token = formats::IndexDivisor(threads)});
}

}  // namespace narrowcast::plan
