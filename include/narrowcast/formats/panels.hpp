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
//   int4            DDDDCCCCBBBBAAAAddddccccbbbbaaaa
//   e2m1            ADDBDDCAAABBBCCCaddbddcaaabbbccc     a pair's leftmost bit is its sign
struct UnitOrder {
  Format format;

  struct Place {
    uint32_t word;
    uint32_t pair;
  };

  NC_INLINE constexpr uint32_t pairs() const { return is_packed(format) ? 4 : 2; }
  NC_INLINE constexpr uint32_t words() const { return kPanelRows * kUnitColumns / 2 / pairs(); }

  NC_INLINE constexpr Place place_of(Cell cell) const {
    const uint32_t thread = cell.row % kPanelRows / 2 * 4 + cell.column % 8 / 2;
    const uint32_t index = cell.column % kUnitColumns / 8 * 2 + cell.row % 2;  // of the thread's 16 pairs
    const uint32_t word = index / pairs();
    return {word / 4 * 512 + thread * 4 + word % 4, index % pairs()};
  }

  // Of the pair's first code.
  NC_INLINE constexpr Cell cell_of(Place place) const {
    const uint32_t thread = place.word % 512 / 4;
    const uint32_t index = (place.word / 512 * 4 + place.word % 4) * pairs() + place.pair;
    return {thread / 4 * 2 + index % 2, index / 2 * 8 + thread % 4 * 2};
  }

  // A pair's share of its word, from its codes as a plain row holds them.
  NC_INLINE constexpr uint32_t spread(uint32_t pair, uint32_t codes) const {
    if (!is_packed(format) && format != Format::int8) return codes << 16 * pair;
    const uint32_t bits = code_bits(format);
    const uint32_t apart = (codes & ((1 << bits) - 1)) | codes >> bits << 16;
    if (format != Format::e2m1) return apart << bits * pair;
    // Three pairs lie as in bf16, but for a shift. The fourth takes the bits between them.
    const uint32_t signs = apart & 0x80008;
    if (pair < 3) return (signs << 12 | (apart & 0x70007) << 6) >> 3 * pair;
    return (apart & 0xC000C) << 11 | (apart & 0x30003) << 10;
  }

  // The inverse.
  NC_INLINE constexpr uint32_t gather(uint32_t pair, uint32_t word) const {
    if (!is_packed(format) && format != Format::int8) return word >> 16 * pair & 0xFFFF;
    const uint32_t bits = code_bits(format);
    uint32_t apart = word >> bits * pair & ((1 << bits) - 1) * 0x10001;
    if (format == Format::e2m1) {
      const uint32_t moved = word << 3 * pair;
      apart = pair < 3 ? (moved >> 12 & 0x80008) | (moved >> 6 & 0x70007)
                       : (word >> 11 & 0xC000C) | (word >> 10 & 0x30003);
    }
    return (apart & 0xFFFF) | apart >> 16 << bits;
  }
};

}  // namespace narrowcast::formats
