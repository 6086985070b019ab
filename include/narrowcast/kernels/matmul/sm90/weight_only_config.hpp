// The shape of a kernel for prepacked weights. Decoded weights are wgmma's rows, from registers, and tokens
// are its columns. Tokens are 16-bit values, or else e4m3, to which 4-bit weights are then decoded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "narrowcast/formats/panels.hpp"
#include "narrowcast/kernels/matmul/sm90/consumer.hpp"
#include "narrowcast/kernels/matmul/weights/decoders.hpp"
#include "narrowcast/kernels/matmul/weights/group_scales.hpp"

namespace narrowcast::kernels::sm90 {

// What dense and grouped kernels share.
template <Decoding D, DType T, Promotion P, bool SplitK, int Tokens, int Channels, int Stages, int Slices>
struct WeightOnlyShape {
  static constexpr bool kFp8 = T == DType::e4m3;
  using Decode = std::conditional_t<kFp8, PlainDecoder, Decoder<D, T>>;
  static constexpr Promotion kPromotion = P;
  static constexpr Decoding kDecoding = D;
  static constexpr DType kValues = T;
  static constexpr bool kWeightOnly = true;
  static constexpr bool kScalesTokens = kFp8;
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
  static constexpr int kSliceUnits = slice_units(T, Tokens, Channels, SplitK);
  static constexpr uint32_t kStageUnits = kSliceUnits * Slices;
  static constexpr uint32_t kBoxUnits = kFp8 ? 2 : 1;  // that a box of tokens spans
  static constexpr uint32_t kDepth = kStageUnits * formats::kUnitColumns;
  static constexpr uint32_t kConsumers = kPanels * Slices * hw::kWarpgroupThreads;

  // A lone warpgroup has no other to work while it waits for its MMAs.
  static constexpr bool kLone = kPanels * Slices == 1;

  static constexpr DecodingFacts kFacts = facts_of(D);
  static constexpr uint32_t kUnitBytes = 4 * formats::UnitOrder{kFacts.format}.words();
  static constexpr uint32_t kScales =
      kFacts.smallest_group == 0 ? 0 : kDepth / kFacts.smallest_group * formats::kPanelRows;
  // With FP8 tokens a slice has one 32-bit scale or four of e8m0. The rows' exponents follow them.
  static constexpr uint32_t kExponentsAt = kFp8 ? Slices * 4 * formats::kPanelRows : 0;
  static constexpr uint32_t kScaleBytes =
      kFp8 ? kExponentsAt + formats::kPanelRows
           : kScales * (D == Decoding::nvfp4 ? 1 : 4) * (kFacts.offsets ? 2 : 1);

  struct alignas(16) Panel {
    std::byte codes[kStageUnits * kUnitBytes];
    std::byte scales[formats::larger(16U, kScaleBytes)];
  };
  static constexpr uint32_t kOffsetsAt = 4 * kScales;  // in `scales`, after the scales themselves

  using Scales = GroupScales<D, T, kSliceUnits * formats::kUnitColumns, kOffsetsAt, Tokens <= 32>;

  struct alignas(1024) Stage {
    std::byte tokens[kStageUnits / kBoxUnits][Tokens * kStep];
    Panel panels[kPanels];
  };

  static NC_DEVICE LeftToEpilogue left_to_epilogue(const Args& args) {
    return {
        .scales = !args.problem.blockwise(), .factor = 1 << Decode::kEpilogueExponent, .token_scales = kFp8};
  }
};

template <class Shape>
struct WeightOnlyConfig : Shape {
  using Shape::kChannels;
  using Shape::kConsumers;
  using Shape::kSplitK;
  using Shape::kStages;
  using Shape::kTokens;
  using typename Shape::Decode;
  using typename Shape::Stage;
  static constexpr bool kGrouped = false;
  static constexpr bool kSharesWeights = false;
  static constexpr bool kAddsOffset = false;
  static constexpr uint32_t kLoaders = 2;  // threads that arrive at a stage's `full` barrier
  static constexpr bool kTradesRegisters = kConsumers == 256 && kTokens >= 128 && (Shape::kFp8 || !kSplitK);
  static constexpr uint32_t kThreads =
      kConsumers + (kSplitK && !kTradesRegisters ? 64 : hw::kWarpgroupThreads);

  struct Storage {
    Stage stages[kStages];
    alignas(16) uint32_t table[Decode::kTableWords];
    EpilogueScales<kTokens, kChannels> epilogue;
    Tile tile;  // that the epilogue's scales belong to
    hw::Barrier full[kStages];
    hw::Barrier empty[kStages];
    hw::Barrier epilogue_full;
    hw::Barrier epilogue_empty;
  };

  static constexpr int kResident = resident_blocks(sizeof(Storage));
  static_assert(sizeof(Storage) <= kMaxSharedBytes);
};

// Whether a kernel has loops for fewer tokens than its tile holds.
template <class C>
inline constexpr bool kNarrowsMmas = C::kGrouped || (C::kSplitK && C::kLone);

// A slice may lie past the end of the last stage, which no producer waits for.
template <class C>
NC_DEVICE int steps_of_slice(const BlockShare<C>& work, const AccumulatorLayout<C>& layout) {
  uint32_t end = work.end_step;
  if constexpr (C::kSlices > 1) {
    const uint32_t units = work.args.problem.w[0].panels.units + C::kStageUnits - 1 - 2 * layout.slice();
    end = formats::smaller(end, units / C::kStageUnits);
  }
  return static_cast<int>(end - work.first_step);
}

}  // namespace narrowcast::kernels::sm90
