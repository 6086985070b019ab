// A matrix product's arguments once they have been checked.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/activation.hpp"
#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/operands.hpp"
#include "narrowcast/formats/panels.hpp"
#include "narrowcast/formats/scale_grid.hpp"

namespace narrowcast::formats {

// [batches, rows, K]. One that is broadcast has batch strides of zero.
struct Operand {
  Matrix data{};
  int64_t batch_bytes = 0;
  int64_t column_bytes = 0;    // between the codes of a row, if it is transposed
  DType values = DType::none;  // of activations that are not quantized
  Format format = Format::e4m3;
  uint8_t row_shift = 31;  // log2 of a block's sizes
  uint8_t column_shift = 31;
  uint32_t batch_scale_rows = 0;
  Panels panels{};
  ScaleGrid scale_grid{};
  Array scale{};  // absent for plain codes
  Array shift{};  // a zero point, which is int32 and subtracted, or an offset, which is added
  Array global_scale{};

  NC_INLINE constexpr bool quantized() const { return values == DType::none; }
  NC_INLINE constexpr bool transposed() const { return column_bytes != 0; }
  NC_INLINE constexpr bool blockwise() const { return column_shift != 31; }
  NC_INLINE constexpr uint32_t bits() const { return quantized() ? code_bits(format) : 16; }

  NC_INLINE constexpr bool prepacked() const { return panels.units != 0; }

  // If it is prepacked, the word that holds a code.
  NC_INLINE constexpr std::byte* word_at(uint32_t batch, Cell cell) const {
    const UnitOrder order{format};
    const uint64_t unit = panels.panel_of(batch, cell.row) * panels.units + cell.column / kUnitColumns;
    return data.data + 4 * (unit * order.words() + order.place_of(cell).word);
  }

  // If it is not.
  NC_INLINE constexpr std::byte* at(uint32_t batch, Cell cell) const {
    const int64_t along = transposed() ? cell.column * column_bytes : int64_t{cell.column} * bits() / 8;
    return data.row(cell.row) + (batch * batch_bytes + along);
  }

  NC_INLINE constexpr uint32_t scale_row(uint32_t batch, uint32_t row) const {
    return batch * batch_scale_rows + (row >> row_shift);
  }

  NC_INLINE constexpr uint64_t scale_index(uint32_t batch, Cell cell) const {
    const uint32_t group = cell.column >> column_shift;
    if (!prepacked()) return scale_grid.offset({scale_row(batch, cell.row), group});
    return (panels.panel_of(batch, cell.row) * panels.groups + group) * kPanelRows + cell.row % kPanelRows;
  }

  NC_INLINE constexpr float shift_sign() const { return shift.dtype == DType::int32 ? -1.0F : 1.0F; }
};

struct Weight : Operand {
  Array bias{};
  float multiplier = 1;
};

// `value` for every channel, unless there is an array.
struct ChannelValues {
  Array array{};
  uint32_t stride = 0;
  float value = 0;
};

struct LinearProblem {
  uint32_t batches = 1;
  uint32_t m = 0;
  uint32_t n = 0;
  uint32_t k = 0;
  Activation activation = Activation::identity;
  bool gated = false;
  bool fast_accum = false;
  DType out_dtype = DType::fp32;
  Matrix out{};  // [batches * m, n]
  ChannelValues out_scale{};
  ChannelValues out_offset{};
  Operand a{};
  Weight w[2]{};  // the gate's and the up projection's, if gated

  NC_INLINE constexpr bool empty() const { return batches == 0 || m == 0 || n == 0; }
  NC_INLINE constexpr uint32_t weights() const { return gated ? 2 : 1; }
  NC_INLINE constexpr bool blockwise() const { return a.blockwise() || w[0].blockwise(); }
};

struct PrepackProblem {
  bool unpack = false;
  uint32_t batches = 1;
  uint32_t n = 0;
  uint32_t k = 0;
  uint64_t words = 0;  // these three count what is prepacked, padding included
  uint64_t scales = 0;
  uint64_t bytes = 0;
  Operand plain{};
  Operand packed{};

  // Each row has a copy of a scale that rows share, and the first gives it back.
  NC_INLINE constexpr bool gives_back(uint32_t batch, uint32_t row) const {
    return row >> plain.row_shift << plain.row_shift == row && (batch == 0 || plain.batch_scale_rows != 0);
  }
};

// For FP8 and int8.
NC_INLINE constexpr Format format_of(DType dtype) {
  switch (dtype) {
    case DType::e4m3: return Format::e4m3;
    case DType::e4m3fnuz: return Format::e4m3fnuz;
    case DType::e5m2: return Format::e5m2;
    default: return Format::int8;
  }
}

NC_INLINE constexpr bool holds_codes(DType dtype) { return storage_dtype(format_of(dtype)) == dtype; }

}  // namespace narrowcast::formats
