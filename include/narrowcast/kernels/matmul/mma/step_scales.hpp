// The scale and offset of each row, for each slice of an 8-bit step. They may have any type, so they pass
// through registers, one step ahead, into one of two sets in shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/memory.hpp"
#include "narrowcast/kernels/matmul/epilogue/value.hpp"
#include "narrowcast/kernels/matmul/mma/config.hpp"
#include "narrowcast/kernels/matmul/schedule/grouped_walk.hpp"

namespace narrowcast::kernels::mma {

// Those of one side. Entries go by slice, and then by row.
template <class C, uint32_t Rows>
class SideScales {
  static constexpr uint32_t kEntries = C::kSlices * Rows;
  static constexpr int kOwn = (kEntries + C::kThreads - 1) / C::kThreads;
  static constexpr bool kOffsets = C::kType == DType::int8;

 public:
  struct Row {
    const problem::Operand& operand;
    uint32_t matrix;
    uint32_t row;
  };

  // `side` has the types and blocks of every row's operand.
  template <class RowAt>
  NC_DEVICE SideScales(const Work& work, const problem::Operand& side, RowAt row_at)
      : side_(side), scaled_(work.problem.blockwise() && side.scale), last_column_(work.end_column - 1) {
    NC_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const Row place = row_at(entry(i) % Rows);
      const uint64_t index =
          uint64_t{place.operand.scale_row(place.matrix, place.row)} * place.operand.scale_grid.row_stride;
      scales_[i] = scaled_ ? place.operand.scale.at(index) : nullptr;
      offsets_[i] = kOffsets && side.offset ? place.operand.offset.at(index) : nullptr;
    }
  }

  // Slices past the end have no codes, and repeat the last scale.
  NC_DEVICE void start(uint32_t column) {
    NC_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const uint32_t own = formats::smaller(column + entry(i) / Rows * C::kSliceColumns, last_column_);
      const uint64_t index = uint64_t{own >> side_.log2_block_columns} * side_.scale_grid.column_stride;
      if (scaled_) held_scales_[i] = device::load_element({scales_[i], side_.scale.dtype}, index);
      if (kOffsets && side_.offset)
        held_offsets_[i] = device::load_element({offsets_[i], side_.offset.dtype}, index);
    }
  }

  NC_DEVICE void finish(ScaleAndOffset* entries) const {
    NC_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      ScaleAndOffset meaning{1, 0};
      if (scaled_) meaning.scale = number(side_.scale.dtype, held_scales_[i]);
      if (kOffsets && side_.offset)
        meaning.offset = number(side_.offset.dtype, held_offsets_[i]) * side_.offset_sign();
      if (entry(i) < kEntries) device::store_shared(entries + entry(i), meaning);
    }
  }

 private:
  static NC_DEVICE uint32_t entry(int index) { return index * C::kThreads + device::thread_index(); }
  static NC_DEVICE float number(DType dtype, uint32_t bits) {
    return dtype == DType::fp32 ? formats::float_of(bits) : device::to_float(dtype, bits);
  }

  const problem::Operand& side_;
  bool scaled_;
  uint32_t last_column_;
  std::byte* scales_[kOwn];
  std::byte* offsets_[kOwn];
  uint32_t held_scales_[kOwn]{};
  uint32_t held_offsets_[kOwn]{};
};

template <class C>
class StepScales {
  using Tokens = SideScales<C, C::kTokens>;
  using Channels = SideScales<C, C::kChannels>;
  static constexpr uint32_t kChannelsAt = C::kSlices * C::kTokens;
  static constexpr uint32_t kSet = kChannelsAt + C::kSlices * C::kChannels;

 public:
  // This brings the first step's.
  NC_DEVICE explicit StepScales(const Work& work)
      : tokens_(work, work.problem.a,
                [&](uint32_t token) -> Tokens::Row {
                  return {work.problem.a, work.tile.input_matrix, source_row(work.problem, work.tile, token)};
                }),
        channels_(work, work.problem.w[0], [&](uint32_t channel) -> Channels::Row {
          const WeightRow place = WeightRow::of<C::kChannels>(work.problem.gated, work.tile, channel);
          return {work.problem.w[place.projection], work.tile.weight,
                  formats::smaller(place.row, work.problem.n - 1)};
        }) {
    start(work.first_column);
    finish();
  }

  NC_DEVICE void start(uint32_t column) {
    tokens_.start(column);
    channels_.start(column);
  }

  // After the next barrier, the two functions below read this step's.
  NC_DEVICE void finish() {
    set_ = kSet - set_;
    tokens_.finish(set());
    channels_.finish(set() + kChannelsAt);
  }

  NC_DEVICE ScaleAndOffset of_token(uint32_t token) const {
    return device::load_shared<ScaleAndOffset>(set() + C::slice() * C::kTokens + token);
  }
  NC_DEVICE ScaleAndOffset of_channel(uint32_t channel) const {
    return device::load_shared<ScaleAndOffset>(set() + kChannelsAt + C::slice() * C::kChannels + channel);
  }

 private:
  NC_DEVICE ScaleAndOffset* set() const {
    constexpr uint32_t kAt = C::kLayout.extra_at;
    return reinterpret_cast<ScaleAndOffset*>(device::shared_memory() + kAt) + set_;
  }

  Tokens tokens_;
  Channels channels_;
  uint32_t set_ = 0;
};

}  // namespace narrowcast::kernels::mma
