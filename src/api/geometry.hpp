// The sizes that follow from a valid shape and scheme.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "narrowcast/formats/scale_grid.hpp"
#include "narrowcast/scheme.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast::api {

struct Geometry {
  uint32_t rows = 0;
  uint32_t columns = 0;
  formats::Blocks blocks;
  formats::ScaleGrid scale_grid;

  Geometry(const Dims& shape, const Scheme& scheme);
};

TensorLayout code_layout(const Dims& shape, Format format);
TensorLayout scale_layout(const Dims& shape, const Scheme& scheme);

// The one stride that steps through all rows, if there is one and they are dense.
std::optional<int64_t> row_stride(const TensorView& view);

// With the last two dimensions swapped.
TensorView transposed(TensorView view);

// Whether the view has rows only once it is transposed.
bool is_transposed(const TensorView& view);

// Whether it is [E, N, K] with dense rows, but no one stride steps through them all. The halves of a joined
// gate and up projection are like this.
bool has_matrices_apart(const TensorView& view);

// The sizes and strides that step through a view's dense rows, the innermost first. Dimensions that one
// stride steps through count as one, and those that are not needed have a size of 1.
struct PagedRows {
  std::array<int64_t, 3> sizes{1, 1, 1};
  std::array<int64_t, 3> strides{};
};

// Absent if three strides are too few, if one is negative, or if rows overlap.
std::optional<PagedRows> paged_rows(const TensorView& view);

inline int64_t element_count(const Dims& shape) {
  uint64_t count = 1;  // may wrap on the way to a size of zero
  for (const int64_t size : shape) count *= size;
  return static_cast<int64_t>(count);
}

}  // namespace narrowcast::api
