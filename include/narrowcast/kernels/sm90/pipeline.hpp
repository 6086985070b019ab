// A Hopper matmul's shape, and the ring of stages between its producers and its consumers.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "narrowcast/device/sm90/barrier.hpp"
#include "narrowcast/kernels/linear/terms.hpp"
#include "narrowcast/kernels/sm90/arguments.hpp"

namespace narrowcast::kernels::sm90 {

namespace hw = device::sm90;

template <Format F, Scaling S, bool Narrow, int Tokens, int Channels, int Stages, int Buffers>
struct Config {
  static constexpr Format kFormat = F;
  static constexpr Scaling kScaling = S;
  static constexpr bool kNarrow = Narrow;
  static constexpr int kTokens = Tokens;
  static constexpr int kChannels = Channels;
  static constexpr int kStages = Stages;
  static constexpr int kBuffers = Buffers;

  // wgmma's rows come in 64s and its columns in 8s, so a narrow kernel makes the few tokens its columns.
  static constexpr int kRows = Narrow ? Channels : Tokens;
  static constexpr int kColumns = Narrow ? Tokens : Channels;
  static constexpr int kWarpgroups = kRows == 64 ? 1 : 2;
  static constexpr int kChunks = kRows / 64 / kWarpgroups;  // of 64 rows, for each warpgroup
  static constexpr uint32_t kConsumers = kWarpgroups * hw::kWarpgroupThreads;

  static constexpr bool kScaled = S == Scaling::coarse || S == Scaling::fine;
  static constexpr bool kShifted = F == Format::int8 && !kScaled;
  static constexpr int kScaleGroups = kScaled && Tokens + Channels < 256 ? 3 : 2;

  // log2 of a run of channels that no tile, and no half of a gated one, begins inside.
  static constexpr int kCoarseShift = std::countr_zero<uint32_t>(Channels == 112 ? 16 : Channels / 2);

  // After the consumers come a warp for the operands, one for their scales, and two for the epilogue's terms.
  static constexpr uint32_t kThreads = kConsumers + (Narrow ? 32 + 32 * kScaled : hw::kWarpgroupThreads);

  // Whether the consumers need more than an even share of the registers.
  static constexpr bool kTradesRegisters = !Narrow && (kChunks > 1 || S == Scaling::fine);

  struct alignas(1024) Stage {
    std::byte tokens[Tokens * kStep];
    std::byte channels[Channels * kStep];
  };

  // Between two steps' scales. Adding 4 spreads the banks, but TMA leaves no gaps.
  static constexpr int kTokenPitch = Narrow ? Tokens + 4 : Tokens;
  static constexpr int kChannelPitch = S == Scaling::fine ? Channels + 4 : Channels >> kCoarseShift;

  struct alignas(128) ScaleGroup {
    float tokens[kScaled ? kScaleSteps * kTokenPitch : 1];
    float channels[kScaled ? kScaleSteps * kChannelPitch : 1];
  };

  struct Storage {
    Stage stages[Stages];
    std::byte patches[Narrow ? 1 : kConsumers / 32 * Buffers][Narrow ? 16 : kPatchRows * formats::smaller(128U, 4 * patch_columns(Channels))];
    ScaleGroup scales[kScaleGroups];
    Terms<Tokens, Channels> terms;
    Tile tile;  // that the terms belong to
    hw::Barrier full[Stages];
    hw::Barrier empty[Stages];
    hw::Barrier scales_full[kScaleGroups];
    hw::Barrier scales_empty[kScaleGroups];
    hw::Barrier terms_full;
    hw::Barrier terms_empty;
  };

  // Two blocks on a multiprocessor let the next kernel's prefetch overlap this one.
  static constexpr int kResident = sizeof(Storage) <= 113 * 1024 ? 2 : 1;
  static_assert(sizeof(Storage) <= 227 * 1024);
};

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
  uint32_t first_step = C::kNarrow ? all_steps() * rank / args.cluster : 0;
  uint32_t end_step = C::kNarrow ? all_steps() * (rank + 1) / args.cluster : all_steps();

  NC_DEVICE uint32_t all_steps() const { return (args.problem.k + kStep - 1) / kStep; }
  NC_DEVICE bool paired() const { return !C::kNarrow && args.cluster == 2; }
  NC_DEVICE Deferred deferred() const { return {!C::kScaled, args.weight_sums}; }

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
    storage.full[thread].init(1);
    storage.empty[thread].init(C::kConsumers / 32 * (schedule.paired() ? 2 : 1));
    if (C::kScaled && thread < C::kScaleGroups) {
      storage.scales_full[thread].init(32);
      storage.scales_empty[thread].init(C::kConsumers / 32);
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
