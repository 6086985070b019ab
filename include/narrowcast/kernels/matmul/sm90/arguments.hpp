// What the host passes to the sm90 matmuls. This header needs no GPU compiler.
#pragma once

#include <cstdint>

#include "narrowcast/kernels/matmul/schedule/dense.hpp"
#include "narrowcast/kernels/matmul/schedule/grouped.hpp"
#include "narrowcast/kernels/matmul/weights/arguments.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::kernels::sm90 {

// A step of the main loop takes this many bytes of each row, which is the width of a TMA box.
inline constexpr uint32_t kStep = 128;

// Block scales are fetched for this many steps at a time.
inline constexpr uint32_t kScaleSteps = 8;

// A grouped kernel loads tokens in runs of this many rows.
inline constexpr uint32_t kTokenRun = 32;

// Whether TMA brings the activations' block scales, and which way they lie in memory.
enum class ScaleBox : uint8_t { none, by_token, by_step };

// A warp of a persistent kernel stores its part of the tile in subtiles of this size.
inline constexpr uint32_t kSubtileRows = 16;
NC_INLINE constexpr uint32_t subtile_columns(uint32_t channels) { return channels > 64 ? 64 : channels / 2; }

// How each step's accumulator is promoted: added to fp32 sums outside the tensor core.
enum class Promotion : uint8_t {
  none,            // it is not; this is for int8, and for FP8 with fast_accum
  unscaled,        // as it is
  tile_scaled,     // times a scale for each token, and one that 16 or more channels share
  channel_scaled,  // times a scale for each token, and one for each channel
};

// The units of a panel that a warpgroup takes from each stage. The largest 16-bit tiles have room for one.
NC_INLINE constexpr int slice_units(DType values, int tokens, int channels, bool split_k) {
  return size_of(values) == 2 && !split_k && tokens * channels > 128 * 128 ? 1 : 2;
}

// A pair of persistent blocks loads one operand together: the tokens, or the weights of short 8-bit
// tiles.
NC_INLINE constexpr bool shares_weights(int tokens, bool split_k) { return !split_k && tokens == 64; }

// One compiled kernel. A split-K kernel is for few tokens: a cluster has one tile, its blocks divide K, and
// the weights are the MMA's rows. Any other is persistent: each block takes tile after tile.
// In a grouped split-K kernel, a cluster of one block does so too.
struct Instance {
  Format format = Format::e4m3;  // of the weight
  Promotion promotion = Promotion::none;
  bool split_k = false;
  int tokens = 0;
  int channels = 0;
  int stages = 0;
  int store_buffers = 0;               // of each warp, for subtiles on their way out
  Decoding decoding = Decoding::none;  // these three are for prepacked weights
  DType values = DType::none;          // of the tokens
  int k_slices = 1;                    // warpgroups that divide each stage's K
  bool grouped = false;

  constexpr bool weight_only() const { return decoding != Decoding::none; }
  constexpr bool shares_weights() const { return !weight_only() && sm90::shares_weights(tokens, split_k); }

  // The elements of K in each stage.
  constexpr uint32_t depth() const {
    return weight_only() ? slice_units(values, tokens, channels, split_k) * k_slices * formats::kUnitColumns
                         : kStep;
  }
};

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct Args {
  TensorMap a{};
  TensorMap w[2]{};
  TensorMap out{};  // as `output_origin` addresses it
  TensorMap a_scales{};
  ScaleBox scale_box = ScaleBox::none;
  DenseSchedule schedule{};   // a tile for each cluster
  GroupedSchedule grouped{};  // takes its place in a grouped kernel
  uint32_t cluster = 1;       // blocks in each
  uint32_t clusters = 0;
  uint32_t steps = 0;
  uint32_t stage_bytes = 0;  // that TMA delivers; for one box, in a weight-only or a grouped kernel
  uint32_t prefetch_steps = 0;
  uint32_t group_scale_bytes = 0;  // these two are for one group of a panel; zero if the stages hold none
  uint32_t group_offset_bytes = 0;
  const float* weight_sums = nullptr;
  const float* token_sums = nullptr;
  problem::Linear problem{};  // without a gate w[1] repeats w[0], so it serves any tile's second half
  ScaleRule scale_rule{};     // for `problem.requantized`, which is absent unless the kernel writes it
};

// TMA clips a store only at the edge of its tensor, but the rows after a tile's live ones may be another
// tile's. So the output's map has two dimensions that both step by a row, and starts kSubtileRows rows before
// the output. The first has just kSubtileRows entries: a box that begins `live` before its end is clipped to
// that many rows. The second makes up the difference.
struct OutputOrigin {
  uint32_t clipped_row;
  uint32_t row;
};

NC_INLINE constexpr OutputOrigin output_origin(const Tile& tile, uint32_t first_row) {
  const uint32_t live = formats::smaller(formats::larger(tile.rows, first_row) - first_row, kSubtileRows);
  return {kSubtileRows - live, tile.output_row + first_row + live};
}

inline constexpr uint32_t kWeightSumThreads = 256;

// For the sum of each row of int8 codes, which a zero point on the other side multiplies. Where the weights
// have that zero point, the tokens stand in for `w`.
struct WeightSumArgs {
  problem::Operand w[2]{};
  float* sums = nullptr;  // [matrices, projections, n]
  uint32_t projections = 1;
  uint32_t rows = 0;  // of all the matrices
  uint32_t n = 0;
  uint32_t k = 0;
};

}  // namespace narrowcast::kernels::sm90
