#include "api/geometry.hpp"

#include <algorithm>
#include <utility>

#include "api/message.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/quantized.hpp"

namespace narrowcast {
namespace api {
namespace {

using formats::BlockKind;

// With row-major strides it would be the scale tensor's shape.
Dims grid_shape(Dims shape, Block block) {
  if (formats::kind_of(block) == BlockKind::tensor) return {1};
  shape.back() = block.columns < 0 ? 1 : formats::ceil_div(shape.back(), block.columns);
  if (block.rows > 1) shape[shape.rank() - 2] = formats::ceil_div(shape[shape.rank() - 2], block.rows);
  return shape;
}

uint32_t row_count(Dims shape) {
  shape.back() = 1;
  return static_cast<uint32_t>(element_count(shape));
}

formats::ScaleGrid grid_of(const Dims& grid_shape, ScaleLayout layout) {
  return {layout, row_count(grid_shape), static_cast<uint32_t>(grid_shape.back())};
}

}  // namespace

Geometry::Geometry(const Dims& shape, const Scheme& scheme)
    : rows(row_count(shape)),
      columns(static_cast<uint32_t>(shape.back())),
      blocks(scheme.block, shape.rank() > 1 ? static_cast<uint32_t>(shape[shape.rank() - 2]) : 1),
      scale_grid(grid_of(grid_shape(shape, scheme.block), scheme.scale_layout)) {}

TensorLayout code_layout(const Dims& shape, Format format) {
  Dims bytes = shape;
  bytes.back() = formats::code_bytes(format, static_cast<uint32_t>(shape.back()));
  return {formats::storage_dtype(format), bytes, contiguous_strides(bytes)};
}

TensorLayout scale_layout(const Dims& shape, const Scheme& scheme) {
  TensorLayout layout{formats::scale_dtype(scheme.scale_format), grid_shape(shape, scheme.block)};
  const formats::ScaleGrid grid = grid_of(layout.shape, scheme.scale_layout);
  if (formats::is_tiled(grid.layout)) layout.shape = {grid.padded_rows, grid.padded_columns};
  if (grid.layout == ScaleLayout::column_major || grid.layout == ScaleLayout::column_major_aligned) {
    Dims one_column = layout.shape;
    one_column.back() = 1;
    layout.strides = contiguous_strides(one_column);
    layout.strides.back() = std::max(grid.column_stride, 1U);
  } else {
    layout.strides = contiguous_strides(layout.shape);
  }
  return layout;
}

std::optional<int64_t> row_stride(const TensorView& view) {
  const Dims& shape = view.shape;
  if (shape.rank() == 0 || view.strides.rank() != shape.rank()) return std::nullopt;
  if (element_count(shape) == 0) return 0;
  if (shape.back() > 1 && view.strides.back() != 1) return std::nullopt;
  int64_t stride = shape.back();
  int64_t rows = 1;
  for (int i = shape.rank() - 2; i >= 0; --i) {
    if (shape[i] == 1) continue;
    if (rows == 1) stride = view.strides[i];
    int64_t expected = 0;
    if (__builtin_mul_overflow(stride, rows, &expected) || view.strides[i] != expected) return std::nullopt;
    if (__builtin_mul_overflow(rows, shape[i], &rows)) return std::nullopt;
  }
  return stride;
}

TensorView transposed(TensorView view) {
  const int last = view.shape.rank() - 1;
  if (last < 1 || view.strides.rank() != view.shape.rank()) return view;
  std::swap(view.shape[last], view.shape[last - 1]);
  std::swap(view.strides[last], view.strides[last - 1]);
  return view;
}

bool is_transposed(const TensorView& view) {
  return !view.has_rows() && row_stride(transposed(view)).value_or(0) != 0;
}

bool has_matrices_apart(const TensorView& view) {
  const auto in_range = [](int64_t stride) { return stride >= 0 && stride < int64_t{1} << 40; };
  return view.shape.rank() == 3 && view.strides.rank() == 3 && !view.has_rows() && view.strides[2] == 1 &&
         std::ranges::all_of(view.strides, in_range);
}

std::optional<PagedRows> paged_rows(const TensorView& view) {
  const Dims& shape = view.shape;
  if (shape.rank() == 0 || view.strides.rank() != shape.rank()) return std::nullopt;
  if (shape.back() > 1 && view.strides.back() != 1) return std::nullopt;
  PagedRows rows;
  size_t levels = 0;
  for (int i = shape.rank() - 2; i >= 0; --i) {
    const int64_t stride = view.strides[i];
    if (shape[i] <= 1) continue;
    if (stride < 0 || static_cast<double>(stride) * static_cast<double>(shape[i]) > 0x1p58)
      return std::nullopt;
    if (levels == 0 || stride != rows.strides[levels - 1] * rows.sizes[levels - 1]) {
      if (levels == rows.sizes.size()) return std::nullopt;
      rows.strides[levels++] = stride;
    }
    rows.sizes[levels - 1] *= shape[i];
  }
  // Each stride must clear all that the smaller ones reach.
  for (size_t i = 0; i < levels; ++i) {
    int64_t reach = shape.back();
    for (size_t j = 0; j < levels; ++j) {
      if (j != i && rows.strides[j] <= rows.strides[i]) reach += (rows.sizes[j] - 1) * rows.strides[j];
    }
    if (rows.strides[i] < reach) return std::nullopt;
  }
  return rows;
}

}  // namespace api

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  uint64_t stride = 1;
  for (int i = shape.rank() - 1; i >= 0; --i) {
    strides[i] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[i], 1);
  }
  return strides;
}

bool TensorView::has_rows() const { return api::row_stride(*this).has_value(); }

size_t TensorLayout::bytes() const {
  if (api::element_count(shape) == 0) return 0;
  int64_t last = 0;
  for (int i = 0; i < shape.rank(); ++i) last += (shape[i] - 1) * strides[i];
  return static_cast<size_t>(last + 1) * size_of(dtype);
}

Status validate(const Dims& shape, const Scheme& scheme) {
  using api::invalid;
  NC_RETURN_IF_ERROR(validate(scheme));
  if (!shape.valid())
    return invalid("the tensor has more than ", kMaxRank, " dimensions; merge some of them");
  if (shape.rank() == 0) return invalid("the tensor has no dimensions; give it the shape [1]");
  if (scheme.block == Block::tile() && shape.rank() < 2) {
    return invalid("the shape is ", shape, "; block ", scheme.block, " needs two dimensions or more");
  }
  // Past 2^38 elements, far more than any device holds, the kernels' index arithmetic would not be exact.
  double rows = 1;
  for (int i = 0; i < shape.rank(); ++i) {
    if (shape[i] < 0 || shape[i] > INT32_MAX)
      return invalid("the shape is ", shape, "; each size must be from 0 to 2^31 - 1");
    if (i + 1 < shape.rank()) rows *= static_cast<double>(shape[i]);
  }
  if (rows > INT32_MAX || rows * static_cast<double>(shape.back()) > 0x1p38) {
    return invalid("the shape is ", shape, "; split it into parts of under 2^31 rows and 2^38 elements");
  }
  return {};
}

QuantizedLayout quantized_layout(const Dims& shape, const Scheme& scheme) {
  QuantizedLayout layout{scheme, shape};
  if (!validate(shape, scheme).ok()) return layout;
  layout.data = api::code_layout(shape, scheme.format);
  layout.scale = api::scale_layout(shape, scheme);
  if (scheme.zero_point) layout.zero_point = {DType::int32, layout.scale.shape, layout.scale.strides};
  if (scheme.two_level()) layout.global_scale = {DType::fp32, {1}, {1}};
  return layout;
}

}  // namespace narrowcast
