// A wave's matrix product, by mma.sync, by MFMA, or else by plain arithmetic.
#pragma once

#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/device/reduce.hpp"
#include "narrowcast/formats/scale_grid.hpp"

namespace narrowcast::device {

// A wave multiplies 16 rows by this many columns, so that each lane holds eight sums at either width.
NC_DEVICE uint32_t wave_columns() { return isa().wave_size / 2; }

// A lane's sums are two runs of four columns. Integer products give int32, and the others fp32.
struct WaveAccumulator {
  Words<4> run[2]{};

  static NC_DEVICE formats::Cell start_of(uint32_t run) {
    const uint32_t lane = lane_index();
    if (isa().wave_size == 64) return {lane % 16, 16 * run + lane / 16 * 4};
    return {lane / 4 + 8 * run, lane % 4 * 4};
  }
};

NC_DEVICE uint32_t add_dot(DType dtype, uint32_t sum, uint32_t a, uint32_t b) {
  if (dtype == DType::int8) {
    NC_UNROLL
    for (int shift = 0; shift < 32; shift += 8)
      sum += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
    return sum;
  }
  const FloatPair x = widen_pair(dtype, a);
  const FloatPair y = widen_pair(dtype, b);
  return formats::bits_of(fmaf(x.high, y.high, fmaf(x.low, y.low, formats::float_of(sum))));
}

template <class Row, class Column>
NC_DEVICE void multiply_plainly(DType dtype, Row row, Column column, WaveAccumulator& sums) {
  // A word at a time, since whole vectors widened to fp32 would not fit in the registers.
  NC_NO_UNROLL
  for (uint32_t at = 0; at < 16; ++at) {
    const auto word_of = [at](const Words<4>& vector) {
      const uint32_t even = at % 4 < 2 ? vector.word[0] : vector.word[2];
      const uint32_t odd = at % 4 < 2 ? vector.word[1] : vector.word[3];
      return at % 2 == 0 ? even : odd;
    };
    NC_UNROLL
    for (int index = 0; index < 8; ++index) {
      const formats::Cell start = WaveAccumulator::start_of(index / 4);
      uint32_t& sum = sums.run[index / 4].word[index % 4];
      sum = add_dot(dtype, sum, word_of(row(start.row, at / 4)),
                    word_of(column(start.column + index % 4, at / 4)));
    }
  }
}

// Adds the products over 64 bytes of K. row(i, part) and column(i, part) give 16 of them. Both sides pair up
// their bytes alike, so the order within the 64 need not be the instruction's own.
// An FP8 `dtype` must be one that DeviceFacts::multiplies.
template <class Row, class Column>
NC_DEVICE void multiply(DType dtype, Row row, Column column, WaveAccumulator& sums) {
  [[maybe_unused]] const uint32_t lane = lane_index();
#ifdef NC_HAS_PTX
  if (isa().ptx) {
    const Words<4> upper = row(lane / 4, lane % 4);
    const Words<4> lower = row(lane / 4 + 8, lane % 4);
    NC_UNROLL
    for (int half = 0; half < 4; half += 2) {
      // Columns are dealt to the two instructions in pairs, which leaves four neighbours in each lane.
      const Words<4> b = column(lane / 8 * 4 + lane / 4 % 2 + half, lane % 4);
      uint32_t* top = sums.run[0].word + half;
      uint32_t* bottom = sums.run[1].word + half;
      Words<4> c{{top[0], top[1], bottom[0], bottom[1]}};
      NC_UNROLL
      for (int i = 0; i < 4; i += 2) {
        c = ptx::mma(dtype, {{upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]}},
                     {{b.word[i], b.word[i + 1]}}, c);
      }
      top[0] = c.word[0];
      top[1] = c.word[1];
      bottom[0] = c.word[2];
      bottom[1] = c.word[3];
    }
    return;
  }
#endif
#ifdef NC_HAS_AMDGCN
  if (isa().matrix_unit == MatrixUnit::mfma) {
    // Our columns are the instruction's rows, since it leaves four neighbouring rows in each lane.
    const Words<4> b = row(lane % 16, lane / 16);
    NC_UNROLL
    for (int run = 0; run < 2; ++run) {
      const Words<4> a = column(16 * run + lane % 16, lane / 16);
      NC_UNROLL
      for (int i = 0; i < 4; i += 2) {
        sums.run[run] =
            amdgcn::mfma(dtype, {{a.word[i], a.word[i + 1]}}, {{b.word[i], b.word[i + 1]}}, sums.run[run]);
      }
    }
    return;
  }
#endif
  multiply_plainly(dtype, row, column, sums);
}

}  // namespace narrowcast::device
