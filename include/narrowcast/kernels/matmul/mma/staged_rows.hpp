// Plain rows of tokens or of 8-bit weights, on their way from global memory through a stage to fragments.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/kernels/matmul/mma/config.hpp"
#include "narrowcast/kernels/matmul/schedule/grouped_walk.hpp"

namespace narrowcast::kernels::mma {

// Where a row's 16-byte vector lies. The same vector of any eight rows in a run is in eight different banks.
template <uint32_t RowBytes>
NC_DEVICE uint32_t swizzled(uint32_t row, uint32_t vector) {
  const uint32_t key = RowBytes == 64 ? row / 2 % 4 : row % 8;
  return row * RowBytes + 16 * (vector ^ key);
}

template <class C, uint32_t Rows>
class StagedRows {
  using Atom = C::Atom;
  using Fragment = C::template Fragment<C::kType>;
  static constexpr uint32_t kSize = size_of(C::kType);
  static constexpr uint32_t kRowBytes = C::kStepColumns * kSize;
  static constexpr uint32_t kVectors = kRowBytes / 16;
  static constexpr uint32_t kRowsAtOnce = C::kThreads / kVectors;
  static constexpr int kCopies = (Rows + kRowsAtOnce - 1) / kRowsAtOnce;

  // A panel gives quarter q the columns that ldmatrix would: word q of each of four vectors. Other targets
  // read whole vectors, so they transpose those words as they store them.
  static constexpr bool kTransposes = !C::kPtx && C::kLoop == Loop::weight_only;

 public:
  // first_byte(row) is where a row begins in global memory. Those from `live_rows` on are not read.
  template <class FirstByte>
  NC_DEVICE StagedRows(const Work& work, uint32_t live_rows, FirstByte first_byte)
      : end_column_(work.end_for(vector() * (16 / kSize))),
        live_copies_(live_rows >= Rows ? kCopies : (live_rows + kRowsAtOnce - 1 - row(0)) / kRowsAtOnce) {
    NC_UNROLL
    for (int i = 0; i < kCopies; ++i)
      from_[i] = first_byte(formats::smaller(row(i), Rows - 1)) + (work.first_column * kSize + 16 * vector());
  }

  NC_DEVICE void start(std::byte* rows, uint32_t column) {
    const int live = column < end_column_ ? live_copies_ : 0;
    NC_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      if (is_staged(i)) copies_[i].start(rows + place(i, vector()), from_[i], i < live);
      from_[i] += kRowBytes;
    }
  }

  NC_DEVICE void finish(std::byte* rows) const {
    NC_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      if (!is_staged(i)) continue;
      if constexpr (kTransposes) {
        NC_UNROLL
        for (int q = 0; q < 4; ++q)
          copies_[i].finish_word(rows + place(i, vector() / 4 * 4 + q) + vector() % 4 * 4, q);
      } else {
        copies_[i].finish(rows + place(i, vector()));
      }
    }
  }

  // `part` counts runs of 64 bytes in the wave's slice.
  static NC_DEVICE Fragment load(const std::byte* rows, uint32_t first_row, int part) {
    rows += first_row * kRowBytes;
    Fragment fragment;
    if constexpr (C::kPtx) {
      const uint32_t lane = device::lane_index();
      fragment.quarter[0] = Atom::load_matrices(rows + in_slice(lane % 8, part, lane / 8));
    } else {
      NC_UNROLL
      for (int i = 0; i < Atom::kQuarters; ++i)
        fragment.quarter[i] =
            device::load_shared<device::Words<4>>(rows + in_slice(Atom::line(), part, Atom::quarter(i)));
    }
    return fragment;
  }

  // As two loads, of these lines and the next. Each ldmatrix here fills the registers of one instruction.
  static NC_DEVICE void load(const std::byte* rows, uint32_t first_row, int part, Fragment (&pair)[2]) {
    NC_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (C::kPtx) {
        const uint32_t lane = device::lane_index();
        const device::Words<4> words =
            Atom::load_matrices(rows + first_row * kRowBytes + in_slice(lane % 16, part, 2 * i + lane / 16));
        NC_UNROLL
        for (int j = 0; j < 4; ++j) pair[j % 2].quarter[0].word[2 * i + j / 2] = words.word[j];
      } else {
        pair[i] = load(rows, first_row + i * Atom::kLines, part);
      }
    }
  }

  // Calls use(down, fragment) with the tokens of each of the wave's products.
  template <class Use>
  static NC_DEVICE void for_each_down(const std::byte* rows, int part, Use use) {
    if constexpr (C::kPtx && C::kDown % 2 == 0) {
      // The assembler keeps all of a wave's tokens in registers. These loads let it keep one instruction's K.
      const uint32_t lane = device::lane_index();
      const uint32_t first = device::opaque(C::token(static_cast<int>(lane / 16)) * kRowBytes +
                                            in_slice(lane % 8, 0, lane / 8 % 2));
      NC_UNROLL
      for (int down = 0; down < C::kDown; down += 2) {
        Fragment pair[2];
        NC_UNROLL
        for (int i = 0; i < 2; ++i) {
          const device::Words<4> words =
              Atom::load_matrices(rows + (first ^ (part % 2 * 64 + i * 32)) +
                                  (down * C::kTokens / C::kDown * kRowBytes + part / 2 * 128));
          NC_UNROLL
          for (int j = 0; j < 4; ++j) pair[j / 2].quarter[0].word[2 * i + j % 2] = words.word[j];
        }
        use(down, pair[0]);
        use(down + 1, pair[1]);
      }
    } else {
      NC_UNROLL
      for (int down = 0; down < C::kDown; ++down) use(down, load(rows, C::token(down), part));
    }
  }

 private:
  static NC_DEVICE uint32_t vector() { return device::thread_index() % kVectors; }
  static NC_DEVICE uint32_t row(int copy) { return copy * kRowsAtOnce + device::thread_index() / kVectors; }
  static NC_DEVICE bool is_staged(int copy) { return Rows % kRowsAtOnce == 0 || row(copy) < Rows; }

  // Whole runs of eight rows are added apart, so that they become an instruction's constant offset.
  static NC_DEVICE uint32_t place(int copy, uint32_t at) {
    const uint32_t whole = copy * kRowsAtOnce / 8 * 8;
    return whole * kRowBytes + swizzled<kRowBytes>(copy * kRowsAtOnce % 8 + row(0), at);
  }

  static NC_DEVICE uint32_t in_slice(uint32_t line, int part, uint32_t quarter) {
    const uint32_t first = C::slice() * (C::kSliceColumns * kSize / 16);
    return part / 2 * 128 + swizzled<kRowBytes>(line, first + part % 2 * 4 + quarter);
  }

  uint32_t end_column_;
  int live_copies_;
  const std::byte* from_[kCopies];
  C::Copy copies_[kCopies];
};

template <class C>
NC_DEVICE StagedRows<C, C::kTokens> staged_tokens(const Work& work) {
  return {work, work.tile.rows, [&](uint32_t token) {
            const problem::Operand& a = work.problem.a;
            return a.data.row(source_row(work.problem, work.tile, token)) +
                   work.tile.input_matrix * a.matrix_bytes;
          }};
}

// Each product's even channels are staged before its odd ones. Rows past N repeat the last.
template <class C>
NC_DEVICE StagedRows<C, C::kChannels> staged_weights(const Work& work) {
  return {work, C::kChannels, [&](uint32_t row) {
            constexpr uint32_t kLines = C::Atom::kLines;
            const uint32_t channel = row / (2 * kLines) * 2 * kLines + row % kLines * 2 + row / kLines % 2;
            const WeightRow place = WeightRow::of<C::kChannels>(work.problem.gated, work.tile, channel);
            const problem::Operand& w = work.problem.w[place.projection];
            return w.data.row(formats::smaller(place.row, work.problem.n - 1)) +
                   work.tile.weight * w.matrix_bytes;
          }};
}

}  // namespace narrowcast::kernels::mma
