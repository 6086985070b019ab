// What the host passes to the matmul kernels. This header needs no GPU compiler.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/linear_problem.hpp"
#include "narrowcast/kernels/arguments.hpp"

namespace narrowcast::kernels {

// Where a block's part of the output begins.
struct Tile {
  uint32_t batch = 0;
  uint32_t token = 0;
  uint32_t channel = 0;
};

// Walks down a band of token tiles before it moves across, so that tiles that run together share operands.
struct TileOrder {
  uint32_t tokens = 1;  // in a tile
  uint32_t channels = 1;
  uint32_t down = 1;  // tiles in a matrix
  uint32_t across = 1;
  uint32_t band = 1;
  uint32_t count = 0;

  NC_INLINE constexpr Tile at(uint32_t index) const {
    const uint32_t in_matrix = index % (down * across);
    const uint32_t top = in_matrix / (band * across) * band;
    const uint32_t height = formats::smaller(band, down - top);
    const uint32_t in_band = in_matrix - top * across;
    return {index / (down * across), (top + in_band % height) * tokens, in_band / height * channels};
  }
};

// What the portable kernel stages for the matrix instructions. All that they cannot take becomes 16-bit.
enum class Staged : uint8_t { int8, fp8, halves };

inline constexpr uint32_t kPortableThreads = 256;

struct PortableInstance {
  Staged staged;
  int tokens;
  int channels;  // under 128, the block's waves also split K
};

struct PrepackArgs {
  Grid grid{};
  formats::PrepackProblem problem{};
};

struct PortableArgs {
  Grid grid{};
  TileOrder order{};
  formats::LinearProblem problem{};
};

}  // namespace narrowcast::kernels
