// The grouped sm90 matmuls. They have the dense kernels' main loops and epilogues, and producers of their
// own.
//
//   Warps         Work                                         Wait at            Arrive at
//   producer 0    finds each tile, and loads its weights       empty              full; sends `found`
//   producer 1    loads the epilogue's scales and biases       `found`            sends `ready`
//   producer 2-3  gather the tokens, with any block scales     `found`, empty     full
//   consumers     the MMAs and the epilogue                    `ready`, full      empty
//
// In a split-K kernel producer 3 is idle. A cluster of several blocks gets at most one tile, since its
// epilogue waits for the producers to exit.
#pragma once

#include <cstdint>
#include <type_traits>

#include "narrowcast/kernels/matmul/sm90/direct_epilogue.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/config.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/epilogue_loader.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/quantizing_epilogue.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/token_loader.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/weight_loader.hpp"
#include "narrowcast/kernels/matmul/sm90/loops.hpp"
#include "narrowcast/kernels/matmul/sm90/split_k_epilogue.hpp"
#include "narrowcast/kernels/matmul/sm90/tma_epilogue.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
NC_DEVICE void consume_grouped(typename C::Storage& storage, const BlockShare<C>& work,
                               const AccumulatorLayout<C>& layout) {
  LoopOf<C> loop(storage, work, layout);
  if constexpr (C::kWeightOnly) {
    DirectEpilogue<C> epilogue(storage, work.args, layout);
    storage.ready.receive([&](const Tile& tile, uint32_t rows, C::TileScales& scales) {
      Sums<C> sums;
      loop.run(sums, rows);
      if constexpr (C::kSplitK) {
        // A cluster has one tile, so it has no more use for the stages.
        if (work.args.cluster > 1)
          return split_k_epilogue(storage.stages, work, layout, Tile(tile), scales, sums);
      }
      epilogue.write(Tile(tile), scales, sums);
    });
  } else if constexpr (C::kSplitK) {
    storage.ready.receive([&](const Tile& tile, uint32_t /*rows*/, C::TileScales& scales) {
      Sums<C> sums;
      loop.run(sums);
      split_k_epilogue(storage.buffer, work, layout, Tile(tile), scales, sums);
    });
  } else {
    std::conditional_t<C::kScaled, QuantizingEpilogue<C>, TmaEpilogue<C>> epilogue(storage, work.args,
                                                                                   layout);
    storage.ready.receive([&](const Tile& tile, uint32_t rows, C::TileScales& scales) {
      if (layout.chunk_row(0) >= rows) return loop.skip();
      Sums<C> sums;
      loop.run(sums);
      if (layout.warp_row(0) < rows) epilogue.write(Tile(tile), scales, sums);
    });
    epilogue.drain();
  }
}

template <class C>
NC_DEVICE void init_grouped_barriers(typename C::Storage& storage) {
  const uint32_t thread = device::thread_index();
  if (thread < C::kStages) {
    storage.full[thread].init(1 + 32 * C::kGatherWarps);
    storage.empty[thread].init_for_warps(C::kConsumers / 32);
  }
  if (thread == 32) storage.found.init(1 + C::kGatherWarps);
  if (thread == 64) storage.ready.init(C::kConsumers / 32);
  hw::Barrier::fence_init();
  device::barrier();
}

template <class C>
NC_KERNEL_OF(C::kThreads, C::kResident)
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
    hw::take_registers<C::kConsumerRegisters>();
    hw::wait_for_previous_kernel();
    consume_grouped(storage, work, AccumulatorLayout<C>{warp});
  } else {
    hw::give_up_registers<C::kProducerRegisters>();
    if (warp == kFirstProducer) return load_weights(storage, work);
    hw::wait_for_previous_kernel();
    if (warp == kFirstProducer + 1) return load_grouped_epilogues<C>(storage, args);
    const uint32_t gather_warp = warp - kFirstProducer - 2;
    if (gather_warp < C::kGatherWarps) TokenLoader<C>(storage, work, gather_warp).run();
  }
}

}  // namespace narrowcast::kernels::sm90
