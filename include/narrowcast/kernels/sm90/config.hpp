// The shape of a kernel whose operands are both 8-bit.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "narrowcast/kernels/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

template <Format F, Scaling S, bool Narrow, int Tokens, int Channels, int Stages, int Buffers>
struct Config {
  static constexpr Format kFormat = F;
  static constexpr Scaling kScaling = S;
  static constexpr bool kWeightOnly = false;
  static constexpr bool kNarrow = Narrow;
  static constexpr int kTokens = Tokens;
  static constexpr int kChannels = Channels;
  static constexpr int kStages = Stages;
  static constexpr int kBuffers = Buffers;
  static constexpr int kSlices = 1;
  static constexpr uint32_t kLoaders = 1;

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
    std::byte patches[Narrow ? 1 : kConsumers / 32 * Buffers]
                     [Narrow ? 16 : kPatchRows * formats::smaller(128U, 4 * patch_columns(Channels))];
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

  static constexpr int kResident = resident_blocks(sizeof(Storage));
  static_assert(sizeof(Storage) <= kMaxSharedBytes);
};

}  // namespace narrowcast::kernels::sm90
