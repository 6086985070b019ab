// The shape of a grouped kernel. That of 32 tokens can split K, and the larger ones are persistent.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/kernels/matmul/sm90/direct_epilogue.hpp"
#include "narrowcast/kernels/matmul/sm90/grouped/tile_queue.hpp"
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

  static constexpr uint32_t kGatherWarps = kSplitK ? 1 : 2;
  static constexpr uint32_t kThreads = kConsumers + hw::kWarpgroupThreads;

  // A stage holds this many boxes of tokens, each of kStep bytes a row.
  static constexpr uint32_t kTokenBoxes = sizeof(Shape::Stage::tokens) / (kTokens * kStep);

  static constexpr bool kStoresByTma = !kSplitK && !Shape::kWeightOnly;

  // The epilogue's buffer holds what pairs of warps exchange, or else a split-K tile's sums.
  static constexpr size_t kSumFloats = kSplitK ? kTokens * sum_pitch(kChannels) : 4;
  static constexpr size_t kBufferFloats = Shape::kWeightOnly ? kConsumers / 2 * kExchangedValues : kSumFloats;

  // A block starts with the most registers that each of its threads can have. The consumers take these, and
  // leave the producers the rest.
  static constexpr int kResident = kSplitK ? 2 : 1;
  static constexpr int kPersistentRegisters = kTokens > 128 ? 232 : 224 * 256 / kConsumers;
  static constexpr int kConsumerRegisters = kSplitK ? 96 : kPersistentRegisters;
  static constexpr int kBlockRegisters = 65536 / kResident / kThreads / 8 * 8 * kThreads;
  static constexpr int kProducerRegisters =
      (kBlockRegisters - kConsumers * kConsumerRegisters) / hw::kWarpgroupThreads;

  using TileScales = EpilogueScales<Shape::kScalesTokens || kSplitK ? kTokens : 1, kChannels, false>;

  struct Storage {
    Shape::Stage stages[kStages];
    std::byte subtiles[kStoresByTma ? kConsumers / 32 : 1][kStoresByTma ? kSubtileRows * 128 : 16];
    alignas(16) float buffer[kBufferFloats];
    ScaleSlot<kTokens> scales[Shape::kScaled ? scale_slots(kStages) : 1];
    alignas(16) uint32_t sources[kTokens];
    TileQueue<std::byte, 4> found;
    TileQueue<TileScales, 2> ready;
    uint32_t table[1];  // no decoder that has one is compiled for these kernels
    hw::Barrier full[kStages];
    hw::Barrier empty[kStages];
  };

  static_assert(sizeof(Storage) <= kMaxSharedBytes && resident_blocks(sizeof(Storage)) == kResident);
};

}  // namespace narrowcast::kernels::sm90
