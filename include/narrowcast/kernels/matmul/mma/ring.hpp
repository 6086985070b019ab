// The ring of stages. While a step is multiplied, the copies of the next ones are in flight.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/kernels/matmul/mma/config.hpp"

namespace narrowcast::kernels::mma {

// A main loop's `start(stage, column)` and `finish(stage)` are the two halves of a step's copies. They are
// called for each step in turn, and past the end they bring zeros.
template <class C, class MainLoop>
NC_DEVICE void fill_ring(MainLoop& loop, const Work& work) {
  constexpr uint32_t kStageBytes = C::kLayout.stage_bytes;
  NC_NO_UNROLL
  for (uint32_t stage = 0; stage < C::kStages - 1; ++stage) {
    loop.start(device::shared_memory() + stage * kStageBytes, work.first_column + stage * C::kStepColumns);
    C::Copy::commit();
    loop.finish(device::shared_memory() + stage * kStageBytes);
  }
}

// multiply(stage, column, refill) calls refill(count) after each part, which is 64 bytes of the tokens' rows.
// One barrier serves both ends of the ring: after it this step's stage is full, and the last one's is free.
template <class C, class MainLoop, class Multiply>
NC_DEVICE void run_ring(MainLoop& loop, const Work& work, Multiply multiply) {
  constexpr uint32_t kStageBytes = C::kLayout.stage_bytes;
  constexpr uint32_t kLast = (C::kStages - 1) * kStageBytes;
  std::byte* full = device::shared_memory();
  std::byte* free = full + kLast;
  uint32_t before_wrap = C::kStages - 1;
  uint32_t column = work.first_column;
  NC_NO_UNROLL
  do {
    C::Copy::template wait<C::kStages - 2>();
    device::barrier();
    const auto refill = [&](int parts_done) {
      if (parts_done != C::kRefillAfter) return;
      loop.start(free, column + (C::kStages - 1) * C::kStepColumns);
      C::Copy::commit();
    };
    refill(0);
    multiply(full, column, refill);
    loop.finish(free);
    free = full;
    full += before_wrap == 0 ? -int{kLast} : int{kStageBytes};
    before_wrap = before_wrap == 0 ? C::kStages - 1 : before_wrap - 1;
    column += C::kStepColumns;
  } while (column < work.end_column);
}

}  // namespace narrowcast::kernels::mma
