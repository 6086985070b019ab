// What the host passes to each kernel. Plans fill these in, so this header needs no GPU compiler.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/scale_grid.hpp"
#include "narrowcast/kernels/grid.hpp"
#include "narrowcast/problem/operands.hpp"
#include "narrowcast/problem/quantize.hpp"
#include "narrowcast/scheme.hpp"

namespace narrowcast::kernels {

enum class Family : uint8_t {
  groups,            // neighbouring lanes share a scale: groups, and short rows
  rows,              // a block of threads takes a row
  row_slices,        // several blocks each measure a whole row, and encode a slice of it
  tiles,             // a block of threads takes a tile
  normalized,        // RMSNorm, with a block of threads for each row
  short_normalized,  // the same, with a few lanes for each row
  transposed,        // any scale, of values that lie column by column
  searched,          // as `groups`, trying several scales
  given_scale,
  given_amax,  // by the caller, or as partial maxima
  partials,    // the first pass of a per-tensor scale
  dequantize,
  copy_scales,
  fnuz_codes,
};

// What a tuned kernel loads.
enum class Input : uint8_t {
  aligned,
  ragged,    // 16-bit values to one-byte codes, at any address and of any width
  by_fours,  // the same, where every row starts and ends at a multiple of four
  gated,
  silu,  // the usual gate, with no y
  // The usual norms: a dynamic scale, a 16-bit weight with no offset, and no y.
  norm,
  norm_with_residual,
  smoothed,  // aligned 16-bit values, times a channel scale
};

constexpr bool gates(Input input) { return input == Input::gated || input == Input::silu; }

// The kind whose kernels take this one too, more slowly.
constexpr Input with_any_options(Input input) {
  if (input == Input::norm || input == Input::norm_with_residual) return Input::aligned;
  if (input == Input::by_fours) return Input::ragged;
  return gates(input) ? Input::gated : input;
}

// What a tuned kernel writes beside, or in the place of, rows of codes and their scales.
enum class Output : uint8_t { plain, zero_points, scattered };

// One compiled kernel. A general one reads its types at run time and takes any alignment and option.
struct Instance {
  Family family;
  int width;                  // elements in a pack, which one thread moves with vector accesses
  int packs;                  // that each thread has in flight
  DType dtype = DType::none;  // of the values; `none` marks the general kernel
  Format format = Format::e4m3;
  ScaleFormat scale_format = ScaleFormat::fp32;
  int group = 0;  // the one group size that it takes; 0 for any
  // Takes one row, with no `num_rows`, tiled layout or fp32 powers of two, and so is short.
  bool flat = false;
  Input input = Input::aligned;
  Output output = Output::plain;

  constexpr bool general() const { return dtype == DType::none; }

  // Only a GPU whose FP8 is fnuz has these kernels. Others encode that format with the general ones.
  constexpr bool needs_fnuz() const { return format == Format::e4m3fnuz; }

  // Whether it takes a row or tile that its threads' packs do not cover, by reading the rest twice.
  constexpr bool rereads() const {
    return general() ||
           (family == Family::rows && (width * packs >= 32 || gates(input) || input == Input::smoothed));
  }
};

// The scheme, with all that depends on it alone worked out.
struct ScaleRule {
  float code_max = 1;
  float code_max_reciprocal = 1;
  float min_scale = 0;
  float amax_limit = 0;
  // A power-of-two scale's exponent field is that of amax's bits plus `pow2_addend`, between the two limits.
  int32_t pow2_addend = 0;
  int32_t min_exponent_field = 0;
  int32_t max_exponent_field = 0;
  uint32_t pow2_underflow = 0;  // an amax with these bits or less gets the smallest scale
  Format format = Format::e4m3;
  bool pow2 = false;
  bool zero_point = false;
  bool toward_zero = false;
  bool saturate = true;
  bool amax_only = false;
  bool is_static = false;
};

// The cells of a tiled layout that may be padding: those right of the scales, and then all from the first
// row of tiles that is not full.
struct Padding {
  uint64_t cells = 0;
  uint64_t right_cells = 0;
  uint64_t last_rows_offset = 0;
  formats::IndexDivisor right_width{};
  formats::IndexDivisor tiles_across{};
};

// Partial maxima are read four at a time. With zero points, those of the negative values follow.
inline constexpr uint32_t kPartialsPerLoad = 4;
inline constexpr uint32_t kMaxPartials = 512;

inline constexpr uint32_t kSearchThreads = 256;

// A norm's slices take turns at runs of this many threads: a wave for each scheduler.
inline constexpr uint32_t kSliceThreads = 128;

// A short norm's row has at most this many values.
inline constexpr uint32_t kShortRow = 256;

// Each 32 threads of the transposed kernel take this many rows, and kTileSize columns.
inline constexpr uint32_t kTransposedRows = 16;
inline constexpr uint32_t kTransposedThreads = 448;  // at most; two such blocks fit in the registers

// The order matters. On an H100 the first 240 bytes share a line of the constant cache, and a kernel that
// reads past them takes 0.1 µs longer. What the tuned kernels need therefore comes first.
struct QuantizeArgs {
  Grid grid{};
  formats::IndexDivisor slots_per_row{};  // a slot is the place of one pack
  problem::Matrix codes{};
  ScaleRule rule{};
  formats::ScaleGrid scale_grid{};
  uint16_t lanes_log2 = 0;   // of the lanes that share a scale in the groups kernel
  uint16_t log2_slices = 0;  // of a row, in the usual norm's kernel
  float scale_value = 1;     // the static scale, where there is no `given_scale`
  uint32_t partial_count = 0;
  uint32_t* partials = nullptr;
  problem::Array out_scale{};
  problem::Array out_global_scale{};
  problem::Array given_scale{};
  problem::Array given_global_scale{};
  problem::Source x{};

  problem::Array out_zero_point{};
  problem::Array given_zero_point{};
  problem::Array amax{};
  formats::Blocks blocks{};
  Padding padding{};
  problem::Scatter scatter{};
  problem::Importance importance{};
};

static_assert(offsetof(QuantizeArgs, x) + offsetof(problem::Source, channel_scale) <= 240);

struct DequantizeArgs : problem::Dequantize {
  Grid grid{};
  formats::IndexDivisor slots_per_row{};
};

struct CopyScalesArgs : problem::CopyScales {
  Grid grid{};
  formats::IndexDivisor slots_per_row{};
};

struct FnuzCodesArgs : problem::FnuzCodes {
  Grid grid{};
  formats::IndexDivisor slots_per_row{};
};

}  // namespace narrowcast::kernels
