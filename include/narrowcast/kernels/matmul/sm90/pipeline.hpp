// The ring of stages that carries operands from a block's producer warps to its consumers.
// kernel.hpp has the table of who waits at which barrier.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/barrier.hpp"
#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/kernels/matmul/epilogue/scales.hpp"
#include "narrowcast/kernels/matmul/sm90/block.hpp"

namespace narrowcast::kernels::sm90 {

inline constexpr size_t kMaxSharedBytes = size_t{227} * 1024;

// Two blocks on a multiprocessor let the next kernel's prefetch overlap this one.
constexpr int resident_blocks(size_t shared_bytes) {
  return shared_bytes <= kMaxSharedBytes / 2 - 512 ? 2 : 1;
}

// A place in a ring: the stage, and the parity of the barrier phase to wait for there.
template <int Stages>
struct PipelineState {
  uint32_t stage = 0;
  uint32_t parity = 0;

  NC_DEVICE void advance() {
    if (++stage != Stages) return;
    stage = 0;
    parity ^= 1;
  }
};

// Calls load(step, stage, its `full` barrier) in one lane, as the stages come free. The whole warp keeps the
// state, so that it can stay in uniform registers: this warp gets few issue slots, and could set the pace.
template <class C, class Load>
NC_DEVICE void for_each_free_stage(typename C::Storage& storage, const BlockShare<C>& work,
                                   PipelineState<C::kStages>& state, Load load) {
  NC_NO_UNROLL
  for (uint32_t step = work.first_step; step < work.end_step; ++step, state.advance()) {
    storage.empty[state.stage].wait(state.parity ^ 1);
    if (hw::elected()) load(step, storage.stages[state.stage], storage.full[state.stage]);
  }
}

// A matrix that serves every batch is alone in its tensor map.
NC_DEVICE hw::BoxOrigin box_origin(const problem::Operand& operand, uint32_t matrix, uint32_t row,
                                   uint32_t box) {
  return {box * kStep, row, operand.matrix_bytes == 0 ? 0 : matrix};
}

// The blocks of a pair that shares its tokens each load half of the box, for both.
template <class C>
NC_DEVICE void load_token_box(const BlockWork<C>& work, std::byte* to, const Tile& tile, uint32_t box,
                              hw::Barrier& full) {
  const bool shared = !C::kSharesWeights && work.paired();
  const uint32_t half = shared ? work.rank * (C::kTokens / 2) : 0;
  const hw::BoxOrigin origin = box_origin(work.args.problem.a, tile.input_matrix, tile.input_row + half, box);
  if (shared)
    return hw::load_box_for_pair(to + half * kStep, &work.args.a, origin, full, hw::cache_policy(false));
  hw::load_box(to, &work.args.a, origin, full, hw::cache_policy(false));
}

// This ends by synchronising all who will use the barriers: the block, or the pair.
template <class C>
NC_DEVICE void init_barriers(typename C::Storage& storage, const BlockWork<C>& work) {
  const uint32_t thread = device::thread_index();
  if (thread < C::kStages) {
    storage.full[thread].init(C::kLoaders);
    storage.empty[thread].init_for_warps(C::kConsumers / 32 * (work.paired() ? 2 : 1));
    if constexpr (C::kScaled) {
      if (thread < C::kScaleStages) {
        storage.scales_full[thread].init(32);
        storage.scales_empty[thread].init_for_warps(C::kConsumers / 32);
      }
    }
    if (!C::kSplitK && thread == 0) {
      storage.epilogue_full.init(64);
      storage.epilogue_empty.init_for_warps(C::kConsumers / 32);
    }
    hw::Barrier::fence_init();
  }
  device::barrier();
  if (work.paired()) {
    hw::cluster_arrive_relaxed();
    hw::cluster_wait();
  }
}

}  // namespace narrowcast::kernels::sm90
