// A prepacked weight's codes, scales and offsets, on their way from global memory to a stage. A tile takes
// whole runs of 16 rows from its panels, and its rows past the last panel repeat that one's.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/formats/panels.hpp"
#include "narrowcast/kernels/matmul/mma/staged_rows.hpp"

namespace narrowcast::kernels::mma {

struct PanelPlace {
  const problem::Operand& w;
  uint64_t panel;
  uint32_t row;  // in the panel

  template <class C>
  static NC_DEVICE PanelPlace of(const Work& work, uint32_t channel) {
    const WeightRow place = WeightRow::of<C::kChannels>(work.problem.gated, work.tile, channel);
    const problem::Operand& w = work.problem.w[place.projection];
    return {w, w.panels.panel_of(work.tile.weight, formats::smaller(place.row, work.problem.n - 1)),
            place.row % formats::kPanelRows};
  }
};

// A slab is four vectors for each pair of rows, one for each quarter. It holds 64 columns of 4-bit codes, or
// 32 of 8-bit ones.
template <class C>
class StagedCodes {
  static constexpr uint32_t kSlabColumns = formats::is_packed(facts_of(C::kDecoding).format) ? 64 : 32;
  static constexpr uint32_t kPanelSlabBytes = formats::kPanelRows * 32;
  static constexpr uint32_t kSlabVectors = 2 * C::kChannels;
  static constexpr uint32_t kVectors = C::kStepColumns / kSlabColumns * kSlabVectors;
  static constexpr int kCopies = kVectors / C::kThreads;
  static constexpr int kSources = (kSlabVectors + C::kThreads - 1) / C::kThreads;
  static_assert(kVectors % C::kThreads == 0);

 public:
  NC_DEVICE explicit StagedCodes(const Work& work)
      : end_column_(
            static_cast<int>(work.end_column - device::thread_index() / kSlabVectors * kSlabColumns)) {
    NC_UNROLL
    for (int i = 0; i < kSources; ++i) {
      const uint32_t vector = i * C::kThreads + device::thread_index();
      const PanelPlace place = PanelPlace::of<C>(work, vector % kSlabVectors / 4 * 2);
      const uint64_t slab = place.panel * place.w.panels.units * (formats::kUnitColumns / kSlabColumns) +
                            work.first_column / kSlabColumns + vector / kSlabVectors;
      from_[i] = place.w.data.data + slab * kPanelSlabBytes + (place.row * 2 + vector % 4) * 16;
    }
  }

  NC_DEVICE void start(std::byte* codes, uint32_t column) {
    NC_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      const uint32_t slabs = i * C::kThreads / kSlabVectors;
      copies_[i].start(codes + place(i), from_[i % kSources] + slabs * kPanelSlabBytes,
                       static_cast<int>(slabs * kSlabColumns) < end_column_ - static_cast<int>(column));
    }
    NC_UNROLL
    for (const std::byte*& from : from_) from += C::kStepColumns / kSlabColumns * kPanelSlabBytes;
  }

  NC_DEVICE void finish(std::byte* codes) const {
    NC_UNROLL
    for (int i = 0; i < kCopies; ++i) copies_[i].finish(codes + place(i));
  }

  // One quarter of the lane's two rows, in the slab that has this column of the wave's slice.
  static NC_DEVICE device::Words<4> load(const std::byte* codes, uint32_t first_channel, uint32_t column,
                                         int quarter) {
    const uint32_t slab = C::slice() * (C::kSliceColumns / kSlabColumns) + column / kSlabColumns;
    return device::load_shared<device::Words<4>>(codes + slab * kSlabVectors * 16 + first_channel * 32 +
                                                 swizzled<64>(C::Atom::line(), C::Atom::quarter(quarter)));
  }

  static constexpr uint32_t kColumns = kSlabColumns;

 private:
  static NC_DEVICE uint32_t place(int copy) {
    return copy * C::kThreads * 16 + swizzled<64>(device::thread_index() / 4, device::thread_index() % 4);
  }

  int end_column_;  // of the steps that have the thread's first slab
  const std::byte* from_[kSources];
  C::Copy copies_[kCopies];
};

// Scales, or offsets. In a stage they go by group, and then by the tile's channel. The rest of their room
// gets zeros.
template <class C, problem::Array problem::Operand::* Values>
class StagedGroups {
  static constexpr uint32_t kVectors = C::kLayout.scale_bytes / 16;
  static constexpr int kCopies = (kVectors + C::kThreads - 1) / C::kThreads;

 public:
  NC_DEVICE StagedGroups(const Work& work, bool wanted) : log2_group_(work.problem.w[0].log2_block_columns) {
    const uint32_t size = wanted ? size_of((work.problem.w[0].*Values).dtype) : 4;
    group_bytes_ = size * formats::kPanelRows;
    NC_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      const uint32_t first = vector(i) * 16 >> size / 2;  // counts values
      const uint32_t group = first / C::kChannels;
      const PanelPlace place = PanelPlace::of<C>(work, first % C::kChannels);
      const bool in_step = wanted && group <= (C::kStepColumns - 1) >> log2_group_;
      const uint64_t index = (place.panel * place.w.panels.groups + group) * formats::kPanelRows + place.row;
      from_[i] = in_step ? (place.w.*Values).data + index * size : place.w.data.data;
      end_column_[i] = in_step ? work.end_for(group << log2_group_) : 0;
      device::compute_now(from_[i]);
    }
  }

  NC_DEVICE void start(std::byte* values, uint32_t column) {
    const uint32_t moved = (column >> log2_group_) * group_bytes_;
    NC_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      if (is_staged(i)) copies_[i].start(values + 16 * vector(i), from_[i] + moved, column < end_column_[i]);
    }
  }

  NC_DEVICE void finish(std::byte* values) const {
    NC_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      if (is_staged(i)) copies_[i].finish(values + 16 * vector(i));
    }
  }

 private:
  static NC_DEVICE uint32_t vector(int copy) { return copy * C::kThreads + device::thread_index(); }
  static NC_DEVICE bool is_staged(int copy) { return kVectors % C::kThreads == 0 || vector(copy) < kVectors; }

  uint32_t log2_group_;
  uint32_t group_bytes_;
  const std::byte* from_[kCopies];
  uint32_t end_column_[kCopies];  // of the steps that have this copy's group
  C::Copy copies_[kCopies];
};

// In place of values that a format does not have.
struct NoGroups {
  NC_DEVICE NoGroups(const Work& /*work*/, bool /*wanted*/) {}
  NC_DEVICE void start(std::byte* /*values*/, uint32_t /*column*/) {}
  NC_DEVICE void finish(std::byte* /*values*/) const {}
};

}  // namespace narrowcast::kernels::mma
