// A family of matmul kernels, as the planner sees it. families.cpp lists them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "narrowcast/context.hpp"
#include "narrowcast/problem/linear.hpp"
#include "narrowcast/status.hpp"
#include "narrowcast/tuning.hpp"

namespace narrowcast::matmul {

struct Family;

// One way to run a product.
struct Candidate {
  const Family* family = nullptr;
  LinearPlan plan{};
  size_t instance = 0;       // in the family's own table of kernels
  float microseconds = 0;    // the cost model's estimate
  bool requantizes = false;  // it writes the problem's `requantized`
  size_t workspace = 0;      // bytes that it needs for sums over parts of K, or of tokens' codes
};

enum class WeightLayout : uint8_t { plain, panels };

// All but `launch` are pure functions, so tests can give them any device.
struct Family {
  std::string_view name;  // in NARROWCAST_DISABLE and `narrowcast info`
  size_t instances;       // the size of its table of kernels

  bool (*runs_on)(const DeviceFacts& facts);

  // Appends each of its plans that can run the product.
  void (*add_candidates)(const problem::Linear& problem, const DeviceFacts& facts,
                         std::vector<Candidate>& all);

  double (*microseconds)(const problem::Linear& problem, const Candidate& candidate,
                         const DeviceFacts& facts);

  // The layout in which it multiplies such a weight fastest by 16-bit activations.
  WeightLayout (*weight_layout)(const Scheme& scheme, bool has_offset);

  Status (*launch)(const Context& context, const DeviceFacts& facts, const problem::Linear& problem,
                   const Candidate& candidate);

  // The reason that it has no plan for a product, and the remedy. Only the last tuned family has this.
  const char* (*why_not)(const problem::Linear& problem, const DeviceFacts& facts) = nullptr;

  bool beats_library = false;  // with many tokens too
  int most_splits = 1;         // of K, whose sums go through the workspace
};

// A product goes to the first that has a plan for it. The last one takes every product on every GPU.
std::span<const Family* const> families();

// A family may use this much workspace: for a float for each of the weights' rows, or for the sums of each
// split of K. Both sizes have room to align them.
inline constexpr size_t kMaxWorkspace = size_t{32} << 20;
constexpr uint64_t weight_sum_bytes(uint64_t rows) { return (rows + 1) * sizeof(float); }
constexpr uint64_t split_bytes(uint64_t rows, int64_t n, int splits) {
  return (splits * rows * formats::round_up(n, 4) + 4) * sizeof(float);
}

}  // namespace narrowcast::matmul
