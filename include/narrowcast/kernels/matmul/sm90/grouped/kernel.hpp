// The grouped sm90 matmuls. They have the dense kernels' main loops and epilogues, and producers of their
// own.
//
//   Warps         Work                                        Wait at       Arrive at
//   consumers     the MMAs                                    full          empty
//                 take a tile, and write it                   tiles_full    tiles_empty
//   producer 0    loads the weights                           empty         full
//   producer 1    passes on tiles, with their epilogues'      tiles_empty   tiles_full
//                 scales and biases
//   producer 2-3  gather the tokens, with any block scales    empty         full
//
// In a split-K kernel producer 3 is idle. A cluster of several blocks gets at most one tile, since its
// epilogue waits for the producers to exit.
#pragma once

#include <cstdint>
#include <type_traits>

#include "narrowcast/kernels/matmul/sm90/direct_epilogue.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/config.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/tiles.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/token_loader.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/weight_loader.hpp"
#include "narrowcast/kernels/matmul/sm90/main_loop.hpp"
#include "narrowcast/kernels/matmul/sm90/split_k_epilogue.hpp"
#include "narrowcast/kernels/matmul/sm90/tma_epilogue.hpp"
#include "narrowcast/kernels/matmul/sm90/weight_only_loop.hpp"

namespace narrowcast::kernels::sm90 {

// Calls body(slot, the tile's live rows) for each of the block's tiles.
template <class C, class Body>
NC_DEVICE void take_tiles(typename C::Storage& storage, Body body) {
  NC_NO_UNROLL
  for (PipelineState<C::kTileStages> state;; state.advance()) {
    storage.tiles_full[state.stage].wait(state.parity);
    const uint32_t rows = hw::uniform(storage.tiles[state.stage].tile.rows);
    if (rows == 0) return;
    body(storage.tiles[state.stage], rows);
    hw::sync_warp();
    if (device::lane_index() == 0) storage.tiles_empty[state.stage].arrive();
  }
}

template <class C>
NC_DEVICE void consume_grouped(typename C::Storage& storage, const BlockShare<C>& work,
                               const AccumulatorLayout<C>& layout) {
  std::conditional_t<C::kWeightOnly, WeightOnlyLoop<C>, MainLoop<C>> loop(storage, work, layout);
  if constexpr (C::kSplitK) {
    take_tiles<C>(storage, [&](C::TileSlot& slot, uint32_t /*rows*/) {
      Sums<C> sums;
      loop.run(sums);
      split_k_epilogue(storage.sums, work, layout, Tile(slot.tile), slot.scales, sums);
    });
  } else if constexpr (C::kWeightOnly) {
    DirectEpilogue<C> epilogue(storage, work.args, layout);
    take_tiles<C>(storage, [&](C::TileSlot& slot, uint32_t rows) {
      Sums<C> sums;
      loop.run(sums, rows);
      epilogue.write(Tile(slot.tile), slot.scales, sums);
    });
  } else {
    TmaEpilogue<C> epilogue(storage, work.args, layout);
    take_tiles<C>(storage, [&](C::TileSlot& slot, uint32_t rows) {
      if (layout.chunk_row(0) >= rows) return loop.skip();
      Sums<C> sums;
      loop.run(sums);
      if (layout.warp_row(0) < rows) epilogue.write(Tile(slot.tile), slot.scales, sums);
    });
    epilogue.drain();
  }
}

template <class C>
NC_DEVICE void init_grouped_barriers(typename C::Storage& storage) {
  const uint32_t thread = device::thread_index();
  if (thread < C::kStages) {
    storage.full[thread].init(1 + 32 * C::kGatherWarps);
    storage.empty[thread].init(C::kConsumers / 32);
    if (thread < C::kTileStages) {
      storage.tiles_full[thread].init(32);
      storage.tiles_empty[thread].init(C::kConsumers / 32);
    }
    hw::Barrier::fence_init();
  }
  device::barrier();
}

template <class C>
NC_KERNEL_OF(C::kThreads, C::kSplitK ? 2 : 1)
void sm90_grouped_linear(NC_IN_PLACE const Args args) {
  auto& storage = hw::dynamic_shared<typename C::Storage>();
  const BlockShare<C> work{args};
  const uint32_t warp = hw::warp_index();
  constexpr uint32_t kFirstProducer = C::kConsumers / 32;
  if (!C::kWeightOnly && warp == kFirstProducer && hw::elected()) {
    hw::prefetch_map(&args.w[0]);
    if (args.problem.gated) hw::prefetch_map(&args.w[1]);
    if (C::kStoresByTma) hw::prefetch_map(&args.out);
  }
  init_grouped_barriers<C>(storage);

  if (warp < kFirstProducer) {
    hw::take_registers<C::kSplitK ? 96 : 224>();
    hw::wait_for_previous_kernel();
    consume_grouped(storage, work, AccumulatorLayout<C>{warp});
  } else {
    hw::give_up_registers<C::kSplitK ? 48 : 56>();
    if (warp == kFirstProducer) return load_weights(storage, work);
    if (warp == kFirstProducer + 1) return publish_tiles(storage, work);
    const uint32_t gather_warp = warp - kFirstProducer - 2;
    if (gather_warp < C::kGatherWarps) TokenLoader<C>(storage, work, gather_warp).run();
  }
}

}  // namespace narrowcast::kernels::sm90
