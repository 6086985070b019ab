// What the host knows of the mma kernels. This header needs no GPU compiler.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/formats/panels.hpp"
#include "narrowcast/kernels/grid.hpp"
#include "narrowcast/kernels/matmul/schedule/dense.hpp"
#include "narrowcast/kernels/matmul/schedule/grouped.hpp"
#include "narrowcast/kernels/matmul/weights/arguments.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::kernels::mma {

enum class Loop : uint8_t {
  int32,        // int8 codes, summed over all of K
  scaled,       // 8-bit codes, whose sums over each 128 of K are scaled and added in fp32
  weight_only,  // prepacked codes, decoded in registers
};

// What a kernel multiplies.
struct Kind {
  Loop loop;
  DType type;  // of the activations
  Decoding decoding = Decoding::none;

  bool operator==(const Kind&) const = default;
};

// How a block divides its tile among its waves, and K into steps.
struct Shape {
  uint32_t tokens = 0;  // zero for no kernel
  uint32_t channels = 0;
  uint32_t wave_tokens = 0;
  uint32_t wave_channels = 0;
  uint32_t slices = 1;         // sets of waves. Each covers the tile, and takes its share of every step
  uint32_t slice_columns = 0;  // of K, in that share
  uint32_t stages = 0;         // steps that shared memory holds
  uint32_t resident = 1;       // blocks for which a multiprocessor must have registers
  // A step's copies start after this many of its parts. Matrix instructions then hide their cost, but they
  // have less time to arrive.
  int refill_after = 0;

  NC_INLINE constexpr uint32_t slice_waves() const {
    return tokens / wave_tokens * (channels / wave_channels);
  }
  NC_INLINE constexpr uint32_t waves() const { return slice_waves() * slices; }
  NC_INLINE constexpr uint32_t step_columns() const { return slices * slice_columns; }
};

// Where everything lies in the shared memory that is allocated at launch, in bytes:
//
//   stages x { tokens | codes | group scales | offsets }    then a decoder's table, or the step scales
//
// After the main loop, the sums take the place of all that, and of up to a quarter more.
struct SharedLayout {
  uint32_t codes_at = 0;
  uint32_t scales_at = 0;
  uint32_t scale_bytes = 0;  // room for fp32 scales of the smallest groups, and as much for any offsets
  uint32_t stage_bytes = 0;
  uint32_t extra_at = 0;
  uint32_t sum_row_bytes = 0;  // padded against bank conflicts
  uint32_t pass_tokens = 0;    // whose sums fit at once
  uint32_t bytes = 0;

  NC_INLINE constexpr SharedLayout(Kind kind, Shape shape) {
    const bool weight_only = kind.loop == Loop::weight_only;
    const DecodingFacts facts = facts_of(kind.decoding);
    const uint32_t weights = shape.channels * shape.step_columns();
    codes_at = shape.tokens * shape.step_columns() * size_of(kind.type);
    scales_at = codes_at + (weight_only && formats::is_packed(facts.format) ? weights / 2 : weights);
    if (facts.smallest_group != 0)
      scale_bytes = weights / facts.smallest_group * (kind.decoding == Decoding::nvfp4 ? 1 : 4);
    stage_bytes = scales_at + scale_bytes * (facts.offsets ? 2 : 1);
    bytes = extra_at = shape.stages * stage_bytes;
    if (kind.decoding == Decoding::table) bytes += 256 * 4;
    if (kind.loop == Loop::scaled) bytes += 2 * shape.slices * (shape.tokens + shape.channels) * 8;
    sum_row_bytes = 4 * (shape.channels + 4);
    pass_tokens = shape.tokens;
    while (shape.slices * pass_tokens * sum_row_bytes > bytes + bytes / 4) pass_tokens /= 2;
    bytes = formats::larger(bytes, shape.slices * pass_tokens * sum_row_bytes);
  }
};

inline constexpr uint32_t kMostSplits = 8;

// Blocks that split K leave their sums in the workspace, as [splits, projections, rows, pitch] floats.
struct PartialSums {
  float* data = nullptr;
  uint32_t splits = 1;
  uint32_t rows = 0;   // of all batches
  uint32_t pitch = 0;  // N, rounded up to whole vectors

  NC_INLINE constexpr float* at(const problem::Linear& problem, uint32_t split, WeightRow channel,
                                const Tile& tile, uint32_t token) const {
    const uint32_t row = tile.weight * problem.m + tile.input_row + token;
    return data + (((split * problem.projections() + channel.projection) * rows + row) * pitch + channel.row);
  }
};

struct Args {
  Grid grid{};
  DenseSchedule schedule{};
  GroupedSchedule grouped{};   // takes its place for a grouped product
  uint32_t split_columns = 0;  // of K, for each block of a tile
  PartialSums partial{};
  problem::Linear problem{};
};

// The tile of the kernel that adds the partial sums. A thread has four of its values.
inline constexpr uint32_t kReduceTokens = 4;
inline constexpr uint32_t kReduceChannels = 256;
inline constexpr uint32_t kReduceThreads = kReduceTokens * kReduceChannels / 4;

}  // namespace narrowcast::kernels::mma
