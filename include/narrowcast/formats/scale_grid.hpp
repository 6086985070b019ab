// Which scale an element has, and where that scale is stored.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/scheme.hpp"

namespace narrowcast::formats {

// An element of the [rows, K] view of a tensor, or a scale of its grid.
struct Cell {
  uint32_t row = 0;
  uint32_t column = 0;
};

inline constexpr uint32_t kTileSize = 128;

enum class BlockKind : uint8_t { tensor, token, group, tile };

NC_INLINE constexpr BlockKind kind_of(Block block) {
  if (block.rows == 1) return block.columns == -1 ? BlockKind::token : BlockKind::group;
  return block.rows == -1 ? BlockKind::tensor : BlockKind::tile;
}

struct Blocks {
  BlockKind kind = BlockKind::tensor;
  uint8_t log2_block_columns = 31;  // log2 of a block's width; no column reaches 2^31
  uint32_t tiles_per_matrix = 1;    // downwards
  IndexDivisor rows_per_matrix{};   // tiles start afresh in each matrix

  constexpr Blocks() = default;
  constexpr Blocks(Block block, uint32_t matrix_rows) : kind(kind_of(block)) {
    if (block.columns > 0) log2_block_columns = static_cast<uint8_t>(__builtin_ctz(block.columns));
    if (kind != BlockKind::tile) return;
    tiles_per_matrix = static_cast<uint32_t>(ceil_div(matrix_rows, kTileSize));
    rows_per_matrix = IndexDivisor(matrix_rows);
  }

  NC_INLINE constexpr Cell scale_of(Cell element) const {
    if (kind == BlockKind::tensor) return {};
    const uint32_t column = element.column >> log2_block_columns;
    if (kind != BlockKind::tile) return {element.row, column};
    const auto [matrix, row] = rows_per_matrix.divide(element.row);
    return {matrix * tiles_per_matrix + row / kTileSize, column};
  }

  NC_INLINE constexpr bool starts_block(Cell element) const {
    if (element.column >> log2_block_columns << log2_block_columns != element.column) return false;
    if (kind == BlockKind::tensor) return element.row == 0;
    return kind != BlockKind::tile || rows_per_matrix.divide(element.row).remainder % kTileSize == 0;
  }

  struct RowRange {
    uint32_t begin;
    uint32_t end;
  };

  NC_INLINE constexpr RowRange rows_of_tile(uint32_t scale_row) const {
    const uint32_t matrix_begin = scale_row / tiles_per_matrix * rows_per_matrix.value();
    const uint32_t begin = matrix_begin + scale_row % tiles_per_matrix * kTileSize;
    return {begin, smaller(begin + kTileSize, matrix_begin + rows_per_matrix.value())};
  }
};

NC_INLINE constexpr bool is_tiled(ScaleLayout layout) { return layout >= ScaleLayout::tiled_128x4; }

struct ScaleGrid {
  ScaleLayout layout = ScaleLayout::row_major;
  uint32_t rows = 1;
  uint32_t columns = 1;
  uint32_t padded_rows = 1;
  uint32_t padded_columns = 1;
  uint32_t row_stride = 1;  // the two strides describe the layouts that are not tiled
  uint32_t column_stride = 1;

  constexpr ScaleGrid() = default;
  constexpr ScaleGrid(ScaleLayout scale_layout, uint32_t scale_rows, uint32_t scale_columns)
      : layout(scale_layout),
        rows(scale_rows),
        columns(scale_columns),
        padded_rows(rows),
        padded_columns(columns) {
    const auto up = [](uint32_t count, uint32_t multiple) {
      return static_cast<uint32_t>(round_up(count, multiple));
    };
    switch (layout) {
      case ScaleLayout::row_major: row_stride = columns; break;
      case ScaleLayout::column_major: column_stride = rows; break;
      case ScaleLayout::column_major_aligned: column_stride = up(rows, 4); break;
      case ScaleLayout::tiled_128x4: padded_rows = up(rows, 128); break;
      case ScaleLayout::tiled_8x4: padded_rows = up(rows, 8); break;
      case ScaleLayout::tiled_amd: padded_rows = up(rows, 256); break;
    }
    if (is_tiled(layout)) padded_columns = up(columns, tile_columns());
  }

  // A tiled layout is tiles of this size, each dense in memory, in row-major order.
  NC_INLINE constexpr uint32_t tile_rows() const {
    if (layout == ScaleLayout::tiled_128x4) return 128;
    return layout == ScaleLayout::tiled_8x4 ? 8 : 32;
  }

  NC_INLINE constexpr uint32_t tile_columns() const { return layout == ScaleLayout::tiled_amd ? 8 : 4; }

  // The row that an offset in a tiled layout belongs to.
  NC_INLINE constexpr uint32_t row_at(uint64_t at, const IndexDivisor& tiles_across) const {
    const auto low = static_cast<uint32_t>(at);
    if (layout == ScaleLayout::tiled_128x4)
      return tiles_across.divide(at / 512).quotient * 128 + low / 4 % 4 * 32 + low / 16 % 32;
    if (layout == ScaleLayout::tiled_8x4) return tiles_across.divide(at / 32).quotient * 8 + low / 4 % 8;
    return tiles_across.divide(at / 256).quotient * 32 + low % 2 * 16 + low / 4 % 16;
  }

  NC_INLINE constexpr uint64_t offset(Cell scale) const {
    const uint32_t r = scale.row;
    const uint32_t c = scale.column;
    if (!is_tiled(layout)) return uint64_t{r} * row_stride + uint64_t{c} * column_stride;
    if (layout == ScaleLayout::tiled_128x4) {
      const uint32_t inside = r % 32 * 16 + r % 128 / 32 * 4 + c % 4;
      return uint64_t{r & ~127U} * padded_columns + uint64_t{c / 4} * 512 + inside;
    }
    if (layout == ScaleLayout::tiled_8x4) {
      return uint64_t{r & ~7U} * padded_columns + uint64_t{c / 4} * 32 + (r % 8 * 4 + c % 4);
    }
    const uint32_t inside = c % 4 * 64 + r % 16 * 4 + c % 8 / 4 * 2 + r % 32 / 16;
    return uint64_t{r & ~31U} * padded_columns + uint64_t{c / 8} * 256 + inside;
  }

  bool operator==(const ScaleGrid&) const = default;
};

}  // namespace narrowcast::formats
