// Checked arguments, reduced to the plain values that the reference and the kernels both take.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/activation.hpp"
#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/scale_grid.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast::problem {

// Numbers of one type; absent when `data` is null.
struct Array {
  std::byte* data = nullptr;
  DType dtype = DType::fp32;

  NC_INLINE constexpr explicit operator bool() const { return data != nullptr; }
  NC_INLINE constexpr std::byte* at(uint64_t index) const { return data + index * size_of(dtype); }

  bool operator==(const Array&) const = default;
};

struct Matrix {
  std::byte* data = nullptr;
  int64_t row_bytes = 0;

  NC_INLINE constexpr std::byte* at(uint32_t row, uint64_t byte) const {
    return data + (int64_t{row} * row_bytes + static_cast<int64_t>(byte));
  }
  NC_INLINE constexpr std::byte* row(uint32_t index) const { return at(index, 0); }

  bool operator==(const Matrix&) const = default;
};

enum class Prologue : uint8_t { none, gate, norm };

// The values to quantize, or what the prologue computes them from. `columns` counts the former.
struct Source {
  Matrix values{};
  uint32_t rows = 0;
  uint32_t columns = 0;
  const int32_t* num_rows = nullptr;
  DType dtype = DType::fp32;
  Prologue prologue = Prologue::none;
  Activation activation = Activation::identity;
  bool keeps_y = false;
  bool adds_residual = false;
  bool transposed = false;  // then each row of `values` holds a column
  Array channel_scale{};
  Array scale{};  // with `global_scale`, what FP8 values are multiplied by
  Array global_scale{};
  Array weight{};  // this and the next four are the norm's
  float weight_offset = 0;
  float eps = 0;
  float columns_reciprocal = 1;
  Matrix residual{};
  Matrix y{};
  SwiGlu swiglu{};

  NC_INLINE constexpr std::byte* at(formats::Cell cell) const {
    if (transposed) return values.at(cell.column, uint64_t{cell.row} * size_of(dtype));
    return values.at(cell.row, uint64_t{cell.column} * size_of(dtype));
  }
};

// What goes with the codes.
struct Scales {
  Array scale{};
  Array zero_point{};
  Array global_scale{};
};

}  // namespace narrowcast::problem
