// What the Hopper matmuls share: a block's schedule, and the ring of stages from its producers to its
// consumers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/barrier.hpp"
#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/kernels/linear/terms.hpp"
#include "narrowcast/kernels/sm90/arguments.hpp"

namespace narrowcast::kernels::sm90 {

namespace hw = device::sm90;

inline constexpr size_t kMaxSharedBytes = size_t{227} * 1024;

// Two blocks on a multiprocessor let the next kernel's prefetch overlap this one.
constexpr int resident_blocks(size_t shared_bytes) {
  return shared_bytes <= kMaxSharedBytes / 2 - 512 ? 2 : 1;
}

NC_DEVICE hw::Corner corner_of(const formats::Operand& operand, uint32_t batch, uint32_t row, uint32_t box) {
  return {box * kStep, row, operand.batch_bytes == 0 ? 0 : batch};
}

// A place in the ring.
template <int Stages>
struct Cursor {
  uint32_t stage = 0;
  uint32_t parity = 0;

  NC_DEVICE void advance() {
    if (++stage != Stages) return;
    stage = 0;
    parity ^= 1;
  }
};

// A block's work. Wide blocks are persistent, and a pair takes tiles side by side. A narrow block has one
// tile, and its share of that tile's steps.
template <class C>
struct Schedule {
  const Args& args;
  uint32_t rank = hw::cluster_rank();
  uint32_t first_tile = device::block_index() / args.cluster;
  uint32_t first_step = C::kNarrow ? args.steps * rank / args.cluster : 0;
  uint32_t end_step = C::kNarrow ? args.steps * (rank + 1) / args.cluster : args.steps;
  NC_DEVICE bool paired() const { return !C::kNarrow && args.cluster == 2; }
  NC_DEVICE Deferred deferred() const {
    if constexpr (C::kWeightOnly) {
      return {!args.problem.blockwise(), nullptr, 1 << C::Decode::kLeftOver};
    } else {
      return {!C::kScaled, args.weight_sums};
    }
  }

  // A pair's blocks each load half, for both.
  NC_DEVICE void load_token_box(std::byte* to, const Tile& tile, uint32_t box, hw::Barrier& full) const {
    const uint32_t half = paired() ? rank * (C::kTokens / 2) : 0;
    const hw::Corner corner = corner_of(args.problem.a, tile.batch, tile.token + half, box);
    if (paired()) return hw::load_box_for_pair(to + half * kStep, &args.a, corner, full);
    hw::load_box(to, &args.a, corner, full, hw::cache_policy(false));
  }

  NC_DEVICE Tile tile_at(uint32_t position) const {
    Tile tile = args.order.at(position);
    if (!C::kNarrow) tile.channel += rank * (args.order.channels / 2);
    return tile;
  }

  Tile first = tile_at(first_tile);

  template <class Body>
  NC_DEVICE void for_each_tile(Body body) const {
    if constexpr (C::kNarrow) {
      body(first);
    } else {
      for (uint32_t tile = first_tile; tile < args.order.count; tile += args.clusters) body(tile_at(tile));
    }
  }
};

// Ends with a barrier of all who will use these.
template <class C>
NC_DEVICE void init_barriers(typename C::Storage& storage, const Schedule<C>& schedule) {
  const uint32_t thread = device::thread_index();
  if (thread < C::kStages) {
    storage.full[thread].init(C::kLoaders);
    storage.empty[thread].init(C::kConsumers / 32 * (schedule.paired() ? 2 : 1));
    if constexpr (C::kScaled) {
      if (thread < C::kScaleGroups) {
        storage.scales_full[thread].init(32);
        storage.scales_empty[thread].init(C::kConsumers / 32);
      }
    }
    if (!C::kNarrow && thread == 0) {
      storage.terms_full.init(64);
      storage.terms_empty.init(C::kConsumers / 32);
    }
    hw::Barrier::fence_init();
  }
  device::barrier();
  if (schedule.paired()) {
    hw::cluster_arrive_relaxed();
    hw::cluster_wait();
  }
}

}  // namespace narrowcast::kernels::sm90
