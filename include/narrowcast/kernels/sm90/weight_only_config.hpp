// A weight-only kernel's shape. Decoded weights are wgmma's rows, from registers, and tokens are its columns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/formats/panels.hpp"
#include "narrowcast/kernels/sm90/decoders.hpp"
#include "narrowcast/kernels/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

template <Decoding D, DType T, bool Narrow, int Tokens, int Channels, int Stages, int Slices>
struct WeightOnlyConfig {
  using Decode = Decoder<D, T>;
  using Halves = hw::Halves<T>;
  static constexpr Decoding kDecoding = D;
  static constexpr DType kValues = T;
  static constexpr bool kWeightOnly = true;
  static constexpr bool kNarrow = Narrow;
  static constexpr bool kScaled = false;
  static constexpr bool kShifted = false;
  static constexpr int kTokens = Tokens;
  static constexpr int kChannels = Channels;
  static constexpr int kColumns = Tokens;
  static constexpr int kChunks = 1;
  static constexpr int kStages = Stages;

  // A warpgroup takes one panel, and one slice of each stage's units.
  static constexpr int kPanels = Channels / formats::kPanelRows;
  static constexpr int kSlices = Slices;
  static constexpr int kSliceUnits = Narrow ? 2 : 1;
  static constexpr uint32_t kStageUnits = kSliceUnits * Slices;
  static constexpr uint32_t kDepth = kStageUnits * formats::kUnitColumns;
  static constexpr uint32_t kConsumers = kPanels * Slices * hw::kWarpgroupThreads;

  // After the consumers come a warp for the weights, one for the tokens, and two for the epilogue's terms.
  static constexpr uint32_t kThreads = kConsumers + (Narrow ? 64 : hw::kWarpgroupThreads);
  static constexpr uint32_t kLoaders = 2;
  static constexpr bool kTradesRegisters = !Narrow;

  static constexpr DecodingFacts kFacts = facts_of(D);
  static constexpr uint32_t kUnitBytes = 4 * formats::UnitOrder{kFacts.format}.words();
  static constexpr uint32_t kTerms = kFacts.group == 0 ? 0 : kDepth / kFacts.group * formats::kPanelRows;
  static constexpr uint32_t kTermBytes = kTerms * (D == Decoding::nvfp4 ? 1 : 4) * (kFacts.shifts ? 2 : 1);

  struct alignas(16) Panel {
    std::byte codes[kStageUnits * kUnitBytes];
    std::byte terms[formats::larger(16U, kTermBytes)];
  };
  static constexpr uint32_t kShiftsAt = 4 * kTerms;  // in `terms`, after the scales

  struct alignas(1024) Stage {
    std::byte tokens[kStageUnits][Tokens * kStep];
    Panel panels[kPanels];
  };

  struct Storage {
    Stage stages[Stages];
    alignas(16) uint32_t table[Decode::kTableWords];
    Terms<Tokens, Channels> terms;
    Tile tile;
    hw::Barrier full[Stages];
    hw::Barrier empty[Stages];
    hw::Barrier terms_full;
    hw::Barrier terms_empty;
  };

  static constexpr int kResident = resident_blocks(sizeof(Storage));
  static_assert(sizeof(Storage) <= kMaxSharedBytes);
};

}  // namespace narrowcast::kernels::sm90
