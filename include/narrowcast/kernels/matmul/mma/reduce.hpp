// Adds the sums that the blocks of a split left in the workspace, in the order of K, and writes the output.
#pragma once

#include <cstdint>

#include "narrowcast/kernels/matmul/epilogue/store.hpp"
#include "narrowcast/kernels/matmul/mma/arguments.hpp"

namespace narrowcast::kernels::mma {

template <uint32_t Tokens, uint32_t Channels>
NC_KERNEL_OF(kReduceThreads, 1)
void reduce_splits(NC_IN_PLACE const Args args) {
  NC_SHARED EpilogueScales<Tokens, Channels> scales;
  NC_SHARED device::Shared<Float4, kReduceThreads> sums;
  const problem::Linear& problem = args.problem;
  const uint32_t thread = device::thread_index();
  const Tile tile = args.schedule.at(static_cast<uint32_t>(args.grid.first_block) + device::block_index());
  const WeightRow place = WeightRow::of<Channels>(problem.gated, tile, 4 * thread % Channels);
  const uint32_t token = 4 * thread / Channels;
  const bool live = token < tile.rows && place.row < problem.n;
  device::wait_for_inputs();

  // These loads are in flight with the scales'.
  Float4 parts[kMostSplits]{};
  NC_UNROLL
  for (uint32_t split = 0; split < kMostSplits; ++split) {
    if (live && split < args.partial.splits)
      parts[split] = device::load<Float4>(args.partial.at(problem, split, place, tile, token));
  }
  scales.load(problem, tile, {.scales = !problem.blockwise()}, thread, kReduceThreads);
  NC_UNROLL
  for (uint32_t split = 1; split < kMostSplits; ++split) parts[0] += parts[split];
  sums.store(thread, parts[0]);
  device::barrier();
  write_tile<false, 1>(problem, tile, scales, thread, kReduceThreads,
                       [&](const OutputFragment& fragment, uint32_t channel, Float4(&four)[1]) {
                         four[0] = sums.load((fragment.token(0) * Channels + channel) / 4);
                       });
}

}  // namespace narrowcast::kernels::mma
