// What the host passes to the kernels around a layer's grouped products. This header needs no GPU compiler.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/kernels/grid.hpp"
#include "narrowcast/problem/experts.hpp"

namespace narrowcast::kernels {

enum class ExpertKernel : uint8_t { route, sort, spread_tokens, combine_any, combine_bf16, combine_fp16 };

inline constexpr uint32_t kCombineThreads = 128;
inline constexpr uint32_t kCombineWidth = 8;  // the columns of a thread

struct RouteArgs {
  Grid grid{};
  problem::Route problem{};
};

struct SortArgs {
  Grid grid{};
  problem::Sort problem{};
  formats::IndexDivisor slots_per_token{};
  uint32_t slots_per_wave = 0;  // a multiple of the wave's size
};

struct SpreadArgs {
  Grid grid{};
  problem::Spread problem{};
};

struct CombineArgs {
  Grid grid{};
  problem::Combine problem{};
  formats::IndexDivisor threads_per_token{};
};

}  // namespace narrowcast::kernels
