// One mma kernel's constants on one matrix unit, and where each wave's work lies in the tile.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/atoms.hpp"
#include "narrowcast/device/copy.hpp"
#include "narrowcast/kernels/matmul/mma/policy.hpp"

namespace narrowcast::kernels::mma {

template <device::MatrixUnit Unit, Loop L, DType T, Decoding D, size_t Slot>
struct Config {
  using Atom = device::Atom<Unit>;
  static constexpr bool kPtx = Unit == device::MatrixUnit::mma_sync;
  using Copy = device::VectorCopy<kPtx>;
  template <DType Type>
  using Fragment = device::Fragment<Type, Atom::kQuarters>;

  static constexpr Loop kLoop = L;
  static constexpr DType kType = T;
  static constexpr Decoding kDecoding = D;
  static constexpr Shape kShape = shape_of(Unit, {L, T, D}, Slot);
  static constexpr SharedLayout kLayout{{L, T, D}, kShape};
  static constexpr uint32_t kTokens = kShape.tokens;
  static constexpr uint32_t kChannels = kShape.channels;
  static constexpr uint32_t kSlices = kShape.slices;
  static constexpr uint32_t kSliceColumns = kShape.slice_columns;
  static constexpr uint32_t kStepColumns = kShape.step_columns();
  static constexpr uint32_t kStages = kShape.stages;
  static constexpr int kRefillAfter = kShape.refill_after;
  static constexpr uint32_t kThreads = kShape.waves() * Atom::kLanes;

  // A wave's part of the tile is this many of the atom's products, in each direction.
  static constexpr int kDown = kShape.wave_tokens / Atom::kLines;
  static constexpr int kAcross = kShape.wave_channels / (2 * Atom::kLines);
  using Accumulator = device::Sums<Atom::kSums>[kDown][kAcross];

  static_assert(kDown > 0 && kAcross > 0 && kLayout.pass_tokens * kDown >= kTokens);
  static_assert(shared_bytes_of({L, T, D}, kShape) <= most_shared_bytes(Unit));
  static_assert(kRefillAfter * 64 <= int{kSliceColumns} * size_of(T));
  static_assert(kPtx || kStages == 2, "registers hold the copies of only one step");
  static_assert(L != Loop::scaled || kSliceColumns == 128, "a slice has one scale for each row");

  static NC_DEVICE uint32_t wave() { return device::thread_index() / Atom::kLanes; }
  static NC_DEVICE uint32_t slice() {
    constexpr uint32_t kSliceWaves = kShape.slice_waves();
    return kSlices == 1 ? 0 : wave() / kSliceWaves;
  }

  // The first token and the first channel of one of the wave's products. Rows of waves take tokens in turn,
  // so that each has its share of every pass of the epilogue.
  static NC_DEVICE uint32_t token(int down) {
    constexpr uint32_t kWavesAcross = kChannels / kShape.wave_channels;
    constexpr uint32_t kWavesDown = kTokens / kShape.wave_tokens;
    return (down * kWavesDown + wave() / kWavesAcross % kWavesDown) * Atom::kLines;
  }
  static NC_DEVICE uint32_t channel(int across) {
    constexpr uint32_t kWavesAcross = kChannels / kShape.wave_channels;
    return (wave() % kWavesAcross * kAcross + across) * 2 * Atom::kLines;
  }
};

// A block's work: a tile, and a range of K.
struct Work {
  const problem::Linear& problem;
  Tile tile;
  uint32_t first_column;
  uint32_t end_column;

  // A step has this one of its columns inside the range if it starts before the result.
  NC_DEVICE uint32_t end_for(uint32_t column) const {
    return end_column - formats::smaller(end_column, column);
  }
};

}  // namespace narrowcast::kernels::mma
