// The shape of a grouped kernel. There are two: 32 tokens by 128 channels, which can split K, and 128 by 256.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/kernels/matmul/sm90/pipeline.hpp"
#include "narrowcast/kernels/matmul/sm90/split_k_epilogue.hpp"
#include "narrowcast/kernels/matmul/sm90/step_scales.hpp"

namespace narrowcast::kernels::sm90 {

// `Shape` is an EightBitShape or a WeightOnlyShape.
template <class Shape>
struct GroupedConfig : Shape {
  using Shape::kChannels;
  using Shape::kConsumers;
  using Shape::kSplitK;
  using Shape::kStages;
  using Shape::kTokens;
  static constexpr bool kGrouped = true;
  static constexpr bool kAddsOffset = false;
  static constexpr int kStoreBuffers = 1;
  static constexpr int kTileStages = 2;

  static constexpr uint32_t kGatherWarps = kSplitK ? 1 : 2;
  static constexpr uint32_t kThreads = kConsumers + hw::kWarpgroupThreads;

  // A stage holds this many boxes of tokens, each of kStep bytes a row.
  static constexpr uint32_t kTokenBoxes = sizeof(Shape::Stage::tokens) / (kTokens * kStep);

  // The epilogue's buffer: a split-K tile's sums, or each warp's subtile on its way to TMA.
  static constexpr size_t kSumBytes = kSplitK ? sizeof(float) * kTokens * sum_pitch(kChannels) : 16;
  static constexpr bool kStoresByTma = !kSplitK && !Shape::kWeightOnly;

  struct TileSlot {
    EpilogueScales<kTokens, kChannels, false> scales;
    Tile tile;  // one with no rows ends the block's work
  };

  struct Storage {
    Shape::Stage stages[kStages];
    std::byte subtiles[kStoresByTma ? kConsumers / 32 : 1][kStoresByTma ? kSubtileRows * 128 : 16];
    alignas(16) std::byte sums[kSumBytes];
    ScaleSlot<kTokens> scales[Shape::kScaled ? scale_slots(kStages) : 1];
    TileSlot tiles[kTileStages];
    uint32_t table[1];  // no decoder that has one is compiled for these kernels
    hw::Barrier full[kStages];
    hw::Barrier empty[kStages];
    hw::Barrier tiles_full[kTileStages];
    hw::Barrier tiles_empty[kTileStages];
  };

  static_assert(sizeof(Storage) <= kMaxSharedBytes && resident_blocks(sizeof(Storage)) == (kSplitK ? 2 : 1));
};

}  // namespace narrowcast::kernels::sm90
