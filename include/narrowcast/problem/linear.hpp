// A matrix product's arguments once they have been checked.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/activation.hpp"
#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/panels.hpp"
#include "narrowcast/formats/scale_grid.hpp"
#include "narrowcast/problem/operands.hpp"
#include "narrowcast/problem/segments.hpp"

namespace narrowcast::problem {

// The log2 of a block's size where the block spans the whole dimension. No index reaches 2^31.
inline constexpr uint8_t kWholeDimension = 31;

// One side of a product: [matrices, rows, K]. Where one matrix serves every batch, its strides are zero.
struct Operand {
  Matrix data{};
  int64_t matrix_bytes = 0;    // from one matrix to the next
  int64_t column_bytes = 0;    // between the codes of a row, if it is transposed
  DType values = DType::none;  // of activations that are not quantized
  Format format = Format::e4m3;
  uint8_t log2_block_rows = kWholeDimension;
  uint8_t log2_block_columns = kWholeDimension;
  uint32_t matrix_scale_rows = 0;  // from one matrix's scales to the next one's
  formats::Panels panels{};
  formats::ScaleGrid scale_grid{};
  Array scale{};   // absent for plain codes
  Array offset{};  // floats, which are added to the codes, or int32 zero points, which are subtracted
  Array global_scale{};
  uint32_t matrix_global_scales = 0;   // one if each matrix has its own
  std::byte* row_exponents = nullptr;  // of prepacked MXFP4, by panel and row: see folding.hpp

  NC_INLINE constexpr bool quantized() const { return values == DType::none; }
  NC_INLINE constexpr bool transposed() const { return column_bytes != 0; }
  NC_INLINE constexpr bool prepacked() const { return panels.units != 0; }
  NC_INLINE constexpr uint32_t bits() const { return quantized() ? formats::code_bits(format) : 16; }
  NC_INLINE constexpr float offset_sign() const { return offset.dtype == DType::int32 ? -1.0F : 1.0F; }

  // Whether its scale changes along K.
  NC_INLINE constexpr bool blockwise() const { return log2_block_columns != kWholeDimension; }

  NC_INLINE constexpr Array global_scale_of(uint32_t matrix) const {
    return {global_scale.data + uint64_t{matrix * matrix_global_scales} * sizeof(float)};
  }

  // The word that holds a code of a prepacked operand.
  NC_INLINE constexpr std::byte* word_at(uint32_t matrix, formats::Cell cell) const {
    const formats::UnitOrder order{format};
    const uint64_t unit =
        panels.panel_of(matrix, cell.row) * panels.units + cell.column / formats::kUnitColumns;
    return data.data + 4 * (unit * order.words() + order.place_of(cell).word);
  }

  // The first byte of an element of an operand that is not prepacked.
  NC_INLINE constexpr std::byte* at(uint32_t matrix, formats::Cell cell) const {
    const int64_t along = transposed() ? cell.column * column_bytes : int64_t{cell.column} * bits() / 8;
    return data.row(cell.row) + (matrix * matrix_bytes + along);
  }

  NC_INLINE constexpr uint32_t scale_row(uint32_t matrix, uint32_t row) const {
    return matrix * matrix_scale_rows + (row >> log2_block_rows);
  }

  // Of an element's scale, and of its offset.
  NC_INLINE constexpr uint64_t scale_index(uint32_t matrix, formats::Cell cell) const {
    const uint32_t group = cell.column >> log2_block_columns;
    if (!prepacked()) return scale_grid.offset({scale_row(matrix, cell.row), group});
    return (panels.panel_of(matrix, cell.row) * panels.groups + group) * formats::kPanelRows +
           cell.row % formats::kPanelRows;
  }

  bool operator==(const Operand&) const = default;
};

struct Weight : Operand {
  Array bias{};
  float multiplier = 1;
  int64_t matrix_bias_bytes = 0;

  NC_INLINE constexpr Array bias_of(uint32_t matrix) const {
    return {bias.data + matrix * matrix_bias_bytes, bias.dtype};
  }

  bool operator==(const Weight&) const = default;
};

// `value` for every channel, unless there is an array.
struct ChannelValues {
  Array array{};
  uint32_t stride = 0;
  float value = 0;

  bool operator==(const ChannelValues&) const = default;
};

// The output as fp8_group128, with row-major scales. A kernel that can, writes this in place of the output.
struct Requantized {
  Matrix codes{};
  float* scales = nullptr;

  bool operator==(const Requantized&) const = default;
};

// `batches` products of [m, k] activations and [n, k] weights. A token is a row of the activations, and a
// channel is a row of the weight, which makes it a column of the output.
// In a grouped product the batches are experts, which share one matrix of activations and the m rows of
// `out`.
struct Linear {
  uint32_t batches = 1;
  uint32_t m = 0;
  uint32_t n = 0;
  uint32_t k = 0;
  Activation activation = Activation::identity;
  bool gated = false;
  bool fast_accum = false;
  bool batch_invariant = false;
  DType out_dtype = DType::fp32;
  uint32_t out_matrix_rows = 0;  // from one batch's first row of `out` to the next one's
  Matrix out{};
  ChannelValues out_scale{};
  ChannelValues out_offset{};
  Operand a{};
  Weight w[2]{};  // the gate's and the up projection's, if gated
  SwiGlu swiglu{};
  bool grouped = false;
  Segments segments{};
  Requantized requantized{};

  NC_INLINE constexpr bool empty() const { return batches == 0 || m == 0 || n == 0; }
  NC_INLINE constexpr uint32_t input_rows() const { return grouped ? segments.input_rows : m; }
  NC_INLINE constexpr uint32_t projections() const { return gated ? 2 : 1; }
  NC_INLINE constexpr bool blockwise() const { return a.blockwise() || w[0].blockwise(); }

  // Whether 8-bit codes can be multiplied as they are, and scaled after each 128 of K. In any other pair,
  // codes must first be decoded.
  NC_INLINE constexpr bool multiplies_codes() const {
    const bool fp8 = formats::is_fp8(a.format) && formats::is_fp8(w[0].format) && !a.offset && !w[0].offset;
    const bool int8 = a.format == Format::int8 && w[0].format == Format::int8;
    return a.quantized() && (fp8 || int8) && a.log2_block_columns >= 7 && w[0].log2_block_columns >= 7;
  }

  bool operator==(const Linear&) const = default;
};

// Rows of a prepacked weight, to dequantize.
struct Expand {
  Operand w{};
  uint32_t first_row = 0;  // of a panel
  uint32_t rows = 0;
  uint32_t k = 0;
  DType dtype = DType::bf16;
  Matrix out{};
};

// If `packed` has no panels, it is plain rows, and only codes are copied.
struct Prepack {
  bool unpack = false;
  uint32_t batches = 1;
  uint32_t n = 0;
  uint32_t k = 0;
  uint64_t scales = 0;  // these three count what is prepacked, padding included
  uint64_t row_exponents = 0;
  uint64_t bytes = 0;
  Operand plain{};
  Operand packed{};

  // Each row has a copy of a scale that rows share. When unpacking, only the first of them writes it.
  NC_INLINE constexpr bool gives_back(uint32_t batch, uint32_t row) const {
    return row >> plain.log2_block_rows << plain.log2_block_rows == row &&
           (batch == 0 || plain.matrix_scale_rows != 0);
  }

  // Each matrix has a copy of a shared global scale, in the same way.
  NC_INLINE constexpr bool moves_global_scale(uint32_t batch) const {
    return !unpack || batch == 0 || plain.matrix_global_scales != 0;
  }
};

}  // namespace narrowcast::problem
