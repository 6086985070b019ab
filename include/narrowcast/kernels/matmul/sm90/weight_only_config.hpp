// A weight-only kernel's shape. Decoded weights are wgmma's rows, from registers, and tokens are its columns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/formats/panels.hpp"
#include "narrowcast/kernels/matmul/sm90/pipeline.hpp"
#include "narrowcast/kernels/matmul/weights/decoders.hpp"
#include "narrowcast/kernels/matmul/weights/group_scales.hpp"

namespace narrowcast::kernels::sm90 {

// What dense and grouped kernels share.
template <Decoding D, DType T, bool SplitK, int Tokens, int Channels, int Stages, int Slices>
struct WeightOnlyShape {
  using Decode = Decoder<D, T>;
  static constexpr Decoding kDecoding = D;
  static constexpr DType kValues = T;
  static constexpr bool kWeightOnly = true;
  static constexpr bool kSplitK = SplitK;
  static constexpr bool kScaled = false;
  static constexpr int kTokens = Tokens;
  static constexpr int kChannels = Channels;
  static constexpr int kColumns = Tokens;
  static constexpr int kStages = Stages;

  // A warpgroup takes one panel, and one slice of each stage's units.
  static constexpr int kChunks = 1;
  static constexpr int kPanels = Channels / formats::kPanelRows;
  static constexpr int kSlices = Slices;
  static constexpr int kSliceUnits = SplitK ? 2 : 1;
  static constexpr uint32_t kStageUnits = kSliceUnits * Slices;
  static constexpr uint32_t kDepth = kStageUnits * formats::kUnitColumns;
  static constexpr uint32_t kConsumers = kPanels * Slices * hw::kWarpgroupThreads;

  static constexpr DecodingFacts kFacts = facts_of(D);
  static constexpr uint32_t kUnitBytes = 4 * formats::UnitOrder{kFacts.format}.words();
  static constexpr uint32_t kScales =
      kFacts.smallest_group == 0 ? 0 : kDepth / kFacts.smallest_group * formats::kPanelRows;
  static constexpr uint32_t kScaleBytes = kScales * (D == Decoding::nvfp4 ? 1 : 4) * (kFacts.offsets ? 2 : 1);

  struct alignas(16) Panel {
    std::byte codes[kStageUnits * kUnitBytes];
    std::byte scales[formats::larger(16U, kScaleBytes)];
  };
  static constexpr uint32_t kOffsetsAt = 4 * kScales;  // in `scales`, after the scales themselves

  using Scales = GroupScales<D, T, kSliceUnits * formats::kUnitColumns, kOffsetsAt, Tokens <= 32>;

  struct alignas(1024) Stage {
    std::byte tokens[kStageUnits][Tokens * kStep];
    Panel panels[kPanels];
  };

  static NC_DEVICE LeftToEpilogue left_to_epilogue(const Args& args) {
    return {.scales = !args.problem.blockwise(), .factor = 1 << Decode::kEpilogueExponent};
  }
};

template <Decoding D, DType T, bool SplitK, int Tokens, int Channels, int Stages, int Slices>
struct WeightOnlyConfig : WeightOnlyShape<D, T, SplitK, Tokens, Channels, Stages, Slices> {
  using Shape = WeightOnlyShape<D, T, SplitK, Tokens, Channels, Stages, Slices>;
  using Shape::kConsumers;
  using typename Shape::Decode;
  using typename Shape::Stage;
  static constexpr bool kGrouped = false;
  static constexpr bool kAddsOffset = false;
  static constexpr uint32_t kThreads = kConsumers + (SplitK ? 64 : hw::kWarpgroupThreads);
  static constexpr uint32_t kLoaders = 2;  // threads that arrive at a stage's `full` barrier
  static constexpr bool kTradesRegisters = !SplitK;

  struct Storage {
    Stage stages[Stages];
    alignas(16) uint32_t table[Decode::kTableWords];
    EpilogueScales<Tokens, Channels> epilogue;
    Tile tile;  // that the epilogue's scales belong to
    hw::Barrier full[Stages];
    hw::Barrier empty[Stages];
    hw::Barrier epilogue_full;
    hw::Barrier epilogue_empty;
  };

  static constexpr int kResident = resident_blocks(sizeof(Storage));
  static_assert(sizeof(Storage) <= kMaxSharedBytes);
};

}  // namespace narrowcast::kernels::sm90
