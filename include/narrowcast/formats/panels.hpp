// The prepacked layout. A panel is 64 rows of the weight, and a unit is 64 columns of a panel. A unit's codes
// lie in the order in which 128 threads give them to the MMA, so each thread loads its own with no shuffle.
// Scales, and offsets, lie by panel, then group, then row.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scale_grid.hpp"

namespace narrowcast::formats {

inline constexpr uint32_t kPanelRows = 64;
inline constexpr uint32_t kUnitColumns = 64;

struct Panels {
  uint32_t per_matrix = 0;  // zero if one matrix serves every batch
  uint32_t units = 0;       // in a panel, and even; zero if the weight is not prepacked
  uint32_t groups = 0;

  NC_INLINE constexpr uint64_t panel_of(uint32_t batch, uint32_t row) const {
    return uint64_t{batch} * per_matrix + row / kPanelRows;
  }

  bool operator==(const Panels&) const = default;
};

// A unit's words each hold pairs of codes. A pair is two neighbours in a row, and decodes to one register of
// two 16-bit values. Below, letters are pairs, and a capital is the second code of its pair:
//
//   bit             31      23      15      7      0
//   one-byte floats BBBBBBBBbbbbbbbbAAAAAAAAaaaaaaaa
//   int8            BBBBBBBBAAAAAAAAbbbbbbbbaaaaaaaa
//   four bits       DDDDCCCCBBBBAAAAddddccccbbbbaaaa
//
// A thread has two rows, and a pair of each in every run of eight columns. The two 4-bit codes of a byte are
// in one row and 16 columns apart, so that FP8 MMAs can take the same layout.
struct UnitOrder {
  Format format;

  struct Place {
    uint32_t word;
    uint32_t pair;
  };

  NC_INLINE constexpr uint32_t pairs() const { return is_packed(format) ? 4 : 2; }
  NC_INLINE constexpr uint32_t words() const { return kPanelRows * kUnitColumns / 2 / pairs(); }

  // Among one thread's words.
  NC_INLINE constexpr Place place_in_thread(uint32_t row, uint32_t run) const {
    if (!is_packed(format)) return {run, row};
    return {run % 2 * 2 + run / 4, 2 * row + run / 2 % 2};
  }

  NC_INLINE constexpr Place place_of(Cell cell) const {
    const uint32_t thread = cell.row % kPanelRows / 2 * 4 + cell.column % 8 / 2;
    const Place own = place_in_thread(cell.row % 2, cell.column % kUnitColumns / 8);
    return {own.word / 4 * 512 + thread * 4 + own.word % 4, own.pair};
  }

  // A pair's share of its word, from its codes as a plain row holds them.
  NC_INLINE constexpr uint32_t spread(uint32_t pair, uint32_t codes) const {
    if (!is_packed(format) && format != Format::int8) return codes << 16 * pair;
    const uint32_t bits = code_bits(format);
    return ((codes & ((1 << bits) - 1)) | codes >> bits << 16) << bits * pair;
  }

  // The inverse.
  NC_INLINE constexpr uint32_t gather(uint32_t pair, uint32_t word) const {
    if (!is_packed(format) && format != Format::int8) return word >> 16 * pair & 0xFFFF;
    const uint32_t bits = code_bits(format);
    const uint32_t apart = word >> bits * pair & ((1 << bits) - 1) * 0x10001;
    return (apart & 0xFFFF) | apart >> 16 << bits;
  }
};

}  // namespace narrowcast::formats
