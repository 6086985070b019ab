// The dense sm90 matmuls: which warp does what. The consumers come first, and the producers are numbered
// after them.
//
//   Warps         Work                                     Wait at             Arrive at
//   consumers     the MMAs                                 full, scales_full   empty, scales_empty
//                 the epilogue                             epilogue_full       epilogue_empty
//   producer 0    8-bit: loads both operands               empty               full
//                 weight-only: loads the weights           empty               full
//   producer 1    8-bit: loads block scales, if any        scales_empty        scales_full
//                 weight-only: loads the activations       empty               full
//   producer 2-3  load the epilogue's scales and biases    epilogue_empty      epilogue_full
//
// A split-K kernel has one tile, so its consumers load the epilogue's scales, and it has no producers 2
// and 3.
#pragma once

#include <cstdint>
#include <type_traits>

#include "narrowcast/kernels/matmul/sm90/config.hpp"
#include "narrowcast/kernels/matmul/sm90/direct_epilogue.hpp"
#include "narrowcast/kernels/matmul/sm90/loops.hpp"
#include "narrowcast/kernels/matmul/sm90/producers.hpp"
#include "narrowcast/kernels/matmul/sm90/split_k_epilogue.hpp"
#include "narrowcast/kernels/matmul/sm90/tma_epilogue.hpp"
#include "narrowcast/kernels/matmul/sm90/weight_only_config.hpp"
#include "narrowcast/kernels/matmul/sm90/weight_only_producers.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
NC_DEVICE void consume(typename C::Storage& storage, const BlockWork<C>& work,
                       const AccumulatorLayout<C>& layout) {
  LoopOf<C> loop(storage, work, layout);
  Sums<C> sums;
  if constexpr (C::kSplitK) {
    // These threads would only be waiting for the first stage.
    storage.epilogue.load(work.args.problem, work.first_tile, C::left_to_epilogue(work.args),
                          device::thread_index(), C::kConsumers);
    if constexpr (C::kWeightOnly) {
      loop.run(sums, hw::uniform(work.first_tile.rows));
    } else {
      loop.run(sums);
    }
    split_k_epilogue(storage.stages, work, layout, work.first_tile, storage.epilogue, sums);
  } else {
    std::conditional_t<C::kWeightOnly, DirectEpilogue<C>, TmaEpilogue<C>> epilogue(storage, work.args,
                                                                                   layout);
    uint32_t parity = 0;
    work.for_each_tile([&](const Tile& /*which comes with the epilogue's scales*/) {
      loop.run(sums);
      storage.epilogue_full.wait(parity);
      parity ^= 1;
      epilogue.write(Tile(storage.tile), storage.epilogue, sums);
      storage.epilogue_empty.arrive_for_warp(layout.lane);
    });
    epilogue.drain();
    // No block may leave while the other still arrives at its barriers.
    if (!work.paired()) return;
    hw::cluster_arrive_relaxed();
    hw::cluster_wait();
  }
}

template <class C>
NC_DEVICE void produce(typename C::Storage& storage, const BlockWork<C>& work, uint32_t warp) {
  if (warp >= 2) {
    if constexpr (!C::kSplitK) load_epilogue_scales(storage, work);
  } else if constexpr (C::kWeightOnly) {
    if (warp == 0) load_panels(storage, work);
    if (warp == 1 && hw::elected()) load_tokens(storage, work);
  } else if (warp == 0) {
    if (hw::elected()) load_operands(storage, work);
  } else if constexpr (C::kScaled) {
    ScaleLoader<C>(storage, work).run();
  }
}

template <class C>
NC_KERNEL_OF(C::kThreads, C::kSplitK ? C::kResident : 1)
void sm90_linear(NC_IN_PLACE const Args args) {
  auto& storage = hw::dynamic_shared<typename C::Storage>();
  const BlockWork<C> work{{args}};
  const uint32_t warp = hw::warp_index();
  constexpr uint32_t kFirstProducer = C::kConsumers / 32;
  if constexpr (C::kWeightOnly) {
    if (warp == kFirstProducer && hw::elected()) prefetch_panels(work);
    C::Decode::fill_table(storage.table, C::kThreads, args.problem.w[0].format);
  } else {
    if (warp == kFirstProducer && hw::elected()) prefetch(work);
  }
  init_barriers(storage, work);
  if (warp < kFirstProducer && (C::kSplitK || C::kScaled)) prefetch_scales(work);
  hw::wait_for_previous_kernel();

  if (warp < kFirstProducer) {
    if constexpr (C::kTradesRegisters) hw::take_registers<232>();
    consume(storage, work, AccumulatorLayout<C>{warp});
  } else {
    if constexpr (C::kTradesRegisters) hw::give_up_registers<40>();
    produce(storage, work, warp - kFirstProducer);
  }
}

// Each warp sums a row. Rows start at multiples of 16 bytes.
template <uint32_t Threads>
NC_KERNEL_OF(Threads, 1)
void weight_sums(NC_IN_PLACE const WeightSumArgs args) {
  const uint32_t index = device::block_index() * (Threads / 32) + device::thread_index() / 32;
  const uint32_t lane = device::thread_index() % 32;
  const uint32_t matrix = index / args.n;
  device::wait_for_inputs();
  if (index >= args.rows) return;
  const std::byte* row = args.w[matrix % args.projections].at(matrix / args.projections, {index % args.n, 0});
  int sum = 0;
  for (uint32_t k = 16 * lane; k + 16 <= args.k; k += 16 * 32) {
    NC_UNROLL
    for (const uint32_t word : device::load<device::Words<4>>(row + k).word)
      sum = __dp4a(static_cast<int>(word), 0x01010101, sum);
  }
  if (lane < args.k % 16) sum += device::load<int8_t>(row + args.k - 1 - lane);
  sum = __reduce_add_sync(0xFFFFFFFFU, sum);
  if (lane == 0) device::store(args.sums + index, static_cast<float>(sum));
}

}  // namespace narrowcast::kernels::sm90
