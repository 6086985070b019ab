// A consumer thread's place in the tile, and in the ring.
#pragma once

#include <cstdint>

#include "narrowcast/device/sm90/wgmma.hpp"
#include "narrowcast/kernels/matmul/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

// A thread's fp32 sums over K, for each of its warpgroup's chunks of 64 rows, in the order of
// hw::Accumulator.
template <class C>
using Sums = float[C::kChunks][C::kColumns / 2];

// Where a consumer thread's sums lie among the MMA's rows and columns. `sum` is an index into a chunk's sums.
template <class C>
struct AccumulatorLayout {
  uint32_t warp;
  uint32_t lane = device::thread_index() % 32;

  NC_DEVICE uint32_t chunk_row(int chunk) const {
    return (C::kChunksAcross ? warp / 4 : warp / 4 * C::kChunks + chunk) * 64;
  }
  NC_DEVICE uint32_t warp_row(int chunk) const { return chunk_row(chunk) + warp % 4 * 16; }
  NC_DEVICE uint32_t column(int sum) const { return sum / 4 * 8 + lane % 4 * 2 + sum % 2; }
  NC_DEVICE uint32_t panel() const { return warp / 4 % (C::kChannels / 64); }
  NC_DEVICE uint32_t slice() const { return warp / 4 / (C::kConsumers / hw::kWarpgroupThreads / C::kSlices); }

  // Prepacking makes a thread's two rows neighbours.
  NC_DEVICE uint32_t row(int chunk, int sum) const {
    if constexpr (C::kWeightOnly) {
      return panel() * 64 + warp % 4 * 16 + lane / 4 * 2 + sum / 2 % 2;
    } else {
      return warp_row(chunk) + lane / 4 + sum / 2 % 2 * 8;
    }
  }
};

// A consumer's place in the ring. Each address is carried from step to step: one that could be worked out
// from the stage's number would be, between one MMA's end and the next one's start.
template <class C>
class Consumer {
 public:
  NC_DEVICE Consumer(C::Storage& storage, const BlockShare<C>& work, const AccumulatorLayout<C>& layout)
      : tokens(&storage.stages[0].tokens),
        channels(&storage.stages[0].tokens + 1),
        full_(storage.full[0].address()),
        empty_(hw::address_in(C::kSplitK || !work.paired() ? work.rank : layout.lane / hw::kArrivingLanes % 2,
                              storage.empty)),
        to_second_(work.paired() ? hw::address_in(1, storage.empty) - hw::address_in(0, storage.empty) : 0),
        releases_(layout.lane < hw::kArrivingLanes * (work.paired() ? 2 : 1)) {
    if constexpr (C::kWeightOnly) {
      tokens.move(layout.slice() * C::kSliceUnits / C::kBoxUnits * C::kTokens * kStep);
    } else {
      (C::kSplitK ? channels : tokens).move(layout.chunk_row(0) * kStep);
    }
  }

  NC_DEVICE uint32_t stage() const { return state_.stage; }

  NC_DEVICE bool arrived() const { return hw::Barrier::test(full_, state_.parity); }
  NC_DEVICE void wait() const { hw::Barrier::wait(full_, state_.parity); }

  // Moves to the next stage, and returns the barrier that `release` takes for the stage that it leaves.
  NC_DEVICE uint32_t advance() {
    const uint32_t left = empty_;
    state_.advance();
    tokens.move(moved_bytes());
    channels.move(moved_bytes());
    full_ += moved_stages() * sizeof(hw::Barrier);
    empty_ += moved_stages() * sizeof(hw::Barrier);
    return left;
  }

  // How far the last `advance` moved.
  NC_DEVICE int moved_stages() const { return state_.stage == 0 ? 1 - C::kStages : 1; }
  NC_DEVICE int moved_bytes() const { return moved_stages() * static_cast<int>(sizeof(typename C::Stage)); }

  // Both producers of a pair write to the stage, so both must be told that it is free.
  NC_DEVICE void release(uint32_t stage) const {
    if (releases_) hw::Barrier::arrive_in_cluster(stage);
    if (hw::kArrivingLanes > 1 && to_second_ != 0) hw::Barrier::arrive_in_cluster(stage + to_second_);
  }

  hw::SharedRows tokens;
  hw::SharedRows channels;

 private:
  uint32_t full_;
  uint32_t empty_;
  uint32_t to_second_;  // from a pair's first barrier. Where every lane arrives, it does so at both.
  bool releases_;
  PipelineState<C::kStages> state_;
};

}  // namespace narrowcast::kernels::sm90
