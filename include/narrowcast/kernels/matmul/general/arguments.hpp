// What the host passes to the general matmul. This header needs no GPU compiler.
#pragma once

#include <cstdint>

#include "narrowcast/kernels/grid.hpp"
#include "narrowcast/kernels/matmul/schedule/dense.hpp"
#include "narrowcast/kernels/matmul/schedule/grouped.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::kernels::general {

// What the MMA multiplies. Operands that it cannot take as they are become 16-bit values.
enum class MmaType : uint8_t { int8, fp8, halves };

inline constexpr uint32_t kThreads = 256;

struct Instance {
  MmaType type;
  int tokens;
  int channels;  // under 128, the block's waves also split K
};

struct Args {
  Grid grid{};
  DenseSchedule schedule{};
  GroupedSchedule grouped{};  // takes its place for a grouped product
  problem::Linear problem{};
};

}  // namespace narrowcast::kernels::general
