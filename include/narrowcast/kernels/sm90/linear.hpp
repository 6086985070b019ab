// The Hopper matmuls: which warp does what.
#pragma once

#include <cstdint>
#include <type_traits>

#include "narrowcast/kernels/sm90/config.hpp"
#include "narrowcast/kernels/sm90/direct_output.hpp"
#include "narrowcast/kernels/sm90/main_loop.hpp"
#include "narrowcast/kernels/sm90/narrow_output.hpp"
#include "narrowcast/kernels/sm90/producers.hpp"
#include "narrowcast/kernels/sm90/weight_only_config.hpp"
#include "narrowcast/kernels/sm90/weight_only_loop.hpp"
#include "narrowcast/kernels/sm90/weight_only_producers.hpp"
#include "narrowcast/kernels/sm90/wide_output.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
NC_DEVICE void consume(typename C::Storage& storage, const Schedule<C>& schedule, const Seat<C>& seat) {
  std::conditional_t<C::kWeightOnly, WeightOnlyLoop<C>, MainLoop<C>> loop(storage, schedule, seat);
  Sums<C> sums;
  if constexpr (C::kNarrow) {
    // These threads would only be waiting for the first stage.
    storage.terms.load(schedule.args.problem, schedule.first, schedule.deferred(), device::thread_index(),
                       C::kConsumers);
    loop.run(sums);
    write_narrow(storage, schedule, seat, sums);
  } else {
    std::conditional_t<C::kWeightOnly, DirectOutput<C>, WideOutput<C>> output(storage, schedule.args, seat);
    schedule.for_each_tile([&](const Tile& /*which comes with the terms*/) {
      loop.run(sums);
      output.write(sums);
    });
    output.drain();
    // No block may leave while the other still arrives at its barriers.
    if (!schedule.paired()) return;
    hw::cluster_arrive_relaxed();
    hw::cluster_wait();
  }
}

template <class C>
NC_DEVICE void produce(typename C::Storage& storage, const Schedule<C>& schedule, uint32_t warp) {
  if (warp >= 2) {
    if constexpr (!C::kNarrow) load_terms(storage, schedule);
  } else if constexpr (C::kWeightOnly) {
    if (warp == 0 && hw::elected()) load_panels(storage, schedule);
    if (warp == 1 && hw::elected()) load_tokens(storage, schedule);
  } else if (warp == 0) {
    if (hw::elected()) load_operands(storage, schedule);
  } else if constexpr (C::kScaled) {
    ScaleLoader<C>(storage, schedule).run();
  }
}

template <class C>
NC_KERNEL_OF(C::kThreads, C::kNarrow ? C::kResident : 1)
void hopper_linear(NC_IN_PLACE const Args args) {
  auto& storage = hw::dynamic_shared<typename C::Storage>();
  const Schedule<C> schedule{args};
  const uint32_t warp = hw::warp_index();
  constexpr uint32_t kFirstProducer = C::kConsumers / 32;
  if constexpr (C::kWeightOnly) {
    if (warp == kFirstProducer && hw::elected()) prefetch_panels(schedule);
    C::Decode::fill_table(storage.table, C::kThreads);
  } else {
    if (warp == kFirstProducer && hw::elected()) prefetch(schedule);
  }
  init_barriers(storage, schedule);
  if (warp < kFirstProducer && (C::kNarrow || C::kScaled)) prefetch_terms(schedule);
  hw::wait_for_previous_kernel();

  if (warp < kFirstProducer) {
    if constexpr (C::kTradesRegisters) hw::take_registers<232>();
    consume(storage, schedule, Seat<C>{warp});
  } else {
    if constexpr (C::kTradesRegisters) hw::give_up_registers<40>();
    produce(storage, schedule, warp - kFirstProducer);
  }
}

// A warp for each row. Rows start at multiples of 16 bytes.
template <uint32_t Threads>
NC_KERNEL_OF(Threads, 1)
void weight_sums(NC_IN_PLACE const WeightSumArgs args) {
  const uint32_t index = device::block_index() * (Threads / 32) + device::thread_index() / 32;
  const uint32_t lane = device::thread_index() % 32;
  const uint32_t matrix = index / args.n;
  device::wait_for_inputs();
  if (index >= args.rows) return;
  const std::byte* row = args.w[matrix % args.weights].at(matrix / args.weights, {index % args.n, 0});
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
