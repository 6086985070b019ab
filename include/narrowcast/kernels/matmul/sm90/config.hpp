// The shape of a kernel whose operands are both 8-bit.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "narrowcast/kernels/matmul/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

// What dense and grouped kernels share.
template <Format F, Promotion S, bool SplitK, int Tokens, int Channels, int Stages>
struct EightBitShape {
  static constexpr Format kFormat = F;
  static constexpr Promotion kPromotion = S;
  static constexpr bool kWeightOnly = false;
  static constexpr bool kScalesTokens = true;  // whether tokens have scales
  static constexpr bool kSplitK = SplitK;
  static constexpr int kTokens = Tokens;
  static constexpr int kChannels = Channels;
  static constexpr int kStages = Stages;
  static constexpr int kSlices = 1;
  static constexpr bool kScaled = S == Promotion::tile_scaled || S == Promotion::channel_scaled;

  // wgmma's rows come in 64s and its columns in 8s, so a split-K kernel makes the few tokens its columns.
  // A warpgroup has chunks of 64 rows by kColumns. They lie one below another, but side by side in the widest
  // tile.
  static constexpr bool kChunksAcross = Channels > 128;
  static constexpr int kRows = SplitK ? Channels : Tokens;
  static constexpr int kColumns = SplitK ? Tokens : formats::smaller(Channels, 128);
  static constexpr int kWarpgroups = kRows == 64 ? 1 : 2;
  static constexpr int kChunks = kChunksAcross ? Channels / kColumns : kRows / 64 / kWarpgroups;
  static constexpr uint32_t kConsumers = kWarpgroups * hw::kWarpgroupThreads;

  struct alignas(1024) Stage {
    std::byte tokens[Tokens * kStep];
    std::byte channels[Channels * kStep];
  };

  static NC_DEVICE LeftToEpilogue left_to_epilogue(const Args& args) {
    return {.scales = !kScaled,
            .weight_sums = args.weight_sums,
            .token_sums = F == Format::int8 && !kScaled ? args.token_sums : nullptr};
  }
};

template <Format F, Promotion S, bool SplitK, int Tokens, int Channels, int Stages, int StoreBuffers>
struct Config : EightBitShape<F, S, SplitK, Tokens, Channels, Stages> {
  using Shape = EightBitShape<F, S, SplitK, Tokens, Channels, Stages>;
  using Shape::kChunks;
  using Shape::kConsumers;
  using Shape::kScaled;
  using typename Shape::Stage;
  static constexpr bool kGrouped = false;
  static constexpr bool kSharesWeights = shares_weights(Tokens, SplitK);
  static constexpr int kStoreBuffers = StoreBuffers;
  static constexpr uint32_t kLoaders = 1;  // threads that arrive at a stage's `full` barrier

  static constexpr bool kAddsOffset = F == Format::int8 && !kScaled;
  static constexpr int kScaleStages = kScaled && Tokens + Channels < 256 ? 3 : 2;

  // With tile scales, 2^this channels share a staged scale. No tile, and no half of a gated one, begins
  // inside such a run.
  static constexpr int kLog2SharedChannels = std::countr_zero<uint32_t>(Channels == 112 ? 16 : Channels / 2);

  static constexpr uint32_t kThreads = kConsumers + (SplitK ? 32 + 32 * kScaled : hw::kWarpgroupThreads);

  // Whether the consumers need more than an even share of the registers.
  static constexpr bool kTradesRegisters = !SplitK && (kChunks > 1 || S == Promotion::channel_scaled);

  // The floats from one step's scales to the next one's. Adding 4 spreads the banks, but TMA leaves no gaps.
  static constexpr int kTokenPitch = SplitK ? Tokens + 4 : Tokens;
  static constexpr int kChannelPitch =
      S == Promotion::channel_scaled ? Channels + 4 : Channels >> kLog2SharedChannels;

  struct alignas(128) ScaleStage {
    float tokens[kScaled ? kScaleSteps * kTokenPitch : 1];
    float channels[kScaled ? kScaleSteps * kChannelPitch : 1];
  };

  struct Storage {
    Stage stages[Stages];
    std::byte subtiles[SplitK ? 1 : kConsumers / 32 * StoreBuffers]
                      [SplitK ? 16 : kSubtileRows * formats::smaller(128U, 4 * subtile_columns(Channels))];
    ScaleStage scales[kScaleStages];
    EpilogueScales<Tokens, Channels> epilogue;
    Tile tile;  // that the epilogue's scales belong to
    hw::Barrier full[Stages];
    hw::Barrier empty[Stages];
    hw::Barrier scales_full[kScaleStages];
    hw::Barrier scales_empty[kScaleStages];
    hw::Barrier epilogue_full;
    hw::Barrier epilogue_empty;
  };

  static constexpr int kResident = resident_blocks(sizeof(Storage));
  static_assert(sizeof(Storage) <= kMaxSharedBytes);
};

}  // namespace narrowcast::kernels::sm90
