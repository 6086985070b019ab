// What the host knows of prepacking and decoding weights. This header needs no GPU compiler.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/kernels/grid.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::kernels {

inline constexpr uint32_t kPrepackThreads = 256;

// A block moves this many bytes of each of a panel's rows.
inline constexpr uint32_t kPrepackRowBytes = 128;
inline constexpr uint32_t kPrepackPitch = kPrepackRowBytes + 16;  // in shared memory

// The first blocks find the rows' exponents, those from `first_for_scales` on move scales, and those from
// `first_for_codes` on move codes.
struct PrepackArgs {
  Grid grid{};
  uint64_t first_for_scales = 0;
  uint64_t first_for_codes = 0;
  uint32_t runs = 0;  // of kPrepackRowBytes, in a row
  problem::Prepack problem{};
};

// A block expands a run of this many units of one panel.
inline constexpr uint32_t kExpandUnits = 4;
inline constexpr uint32_t kExpandThreads = 256;

// The formats that have an expanding kernel each. The last stands for all one-byte floats.
inline constexpr Format kUnitOrders[]{Format::int4, Format::e2m1, Format::int8, Format::e4m3};

struct ExpandArgs {
  Grid grid{};
  formats::IndexDivisor runs{};  // in a panel
  problem::Expand problem{};
};

// How a weight-only kernel makes 16-bit values of prepacked codes. Each has a Decoder in decoders.hpp.
enum class Decoding : uint8_t { none, int4, int8, e4m3, e2m1, nvfp4, int4_by_16, banked_table, table };

// The first that fits a weight is taken. `table` is left out: it stands in for `banked_table` in kernels that
// have no room for that.
inline constexpr Decoding kDecodings[]{Decoding::int4,        Decoding::int8,  Decoding::e4m3,
                                       Decoding::e2m1,        Decoding::nvfp4, Decoding::int4_by_16,
                                       Decoding::banked_table};

struct DecodingFacts {
  Format format = Format::e4m3;
  uint32_t smallest_group = 0;  // zero if it takes only a scale for each channel
  bool offsets = false;         // whether it takes zero points and offsets
};

NC_INLINE constexpr DecodingFacts facts_of(Decoding decoding) {
  switch (decoding) {
    case Decoding::int4: return {.format = Format::int4, .smallest_group = 32, .offsets = true};
    case Decoding::int8: return {.format = Format::int8, .smallest_group = 32, .offsets = true};
    case Decoding::e4m3: return {.format = Format::e4m3, .smallest_group = 32};
    case Decoding::e2m1: return {.format = Format::e2m1, .smallest_group = 32};
    case Decoding::nvfp4: return {.format = Format::e2m1, .smallest_group = 16};
    case Decoding::int4_by_16: return {.format = Format::int4, .smallest_group = 16};
    case Decoding::banked_table:
    case Decoding::table: return {.format = Format::hif8};
    case Decoding::none: break;
  }
  return {};
}

// For a prepacked weight whose groups have this width, or -1 if it has none.
constexpr Decoding decoding_for(Format format, int group, DType scale, bool has_offset) {
  const bool e4m3_scales = group > 0 && scale == DType::e4m3;  // which only NVFP4's decoder takes
  for (const Decoding decoding : kDecodings) {
    const DecodingFacts facts = facts_of(decoding);
    const auto smallest = static_cast<int>(facts.smallest_group);
    const bool blocks_suit = decoding == Decoding::nvfp4
                                 ? e4m3_scales && group == smallest
                                 : !e4m3_scales && (group < 0 || (smallest > 0 && group >= smallest));
    const bool format_suits = decoding == Decoding::banked_table
                                  ? !formats::is_packed(format) && !formats::is_integer(format)
                                  : facts.format == format;
    if (format_suits && blocks_suit && (facts.offsets || !has_offset)) return decoding;
  }
  return Decoding::none;
}

}  // namespace narrowcast::kernels
