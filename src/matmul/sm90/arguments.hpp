// A product as the sm90 kernels take it: tensor maps, a schedule and a grid. These are pure functions.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "matmul/family.hpp"
#include "matmul/sm90/instances.hpp"

namespace narrowcast::matmul::sm90 {

// A [matrices, rows, bytes] tensor, and the box that TMA moves. It is absent if `address` is zero.
struct TensorMapSpec {
  uintptr_t address = 0;
  std::array<uint64_t, 3> sizes{};    // from the innermost
  std::array<uint64_t, 2> strides{};  // of rows and matrices, in bytes
  uint32_t box_width = 0;
  uint32_t box_rows = 0;
  bool words = false;  // the innermost size, and the box's, count fp32 values and not bytes
  // L2 fetches the next step with each one. That helps only a kernel that waits for memory and little else.
  bool reads_ahead = false;
};

TensorMapSpec operand_map(const problem::Linear& problem, const problem::Operand& operand, uint32_t rows);

// All batches' rows, as one matrix.
TensorMapSpec output_map(const problem::Linear& problem);

bool tma_takes(const TensorMapSpec& map);

bool has_weight_offset(const problem::Linear& problem);

// Of all the activations' matrices.
uint64_t token_rows(const problem::Linear& problem);

// Of all the weights' matrices, and both projections.
uint64_t weight_rows(const problem::Linear& problem);

uint32_t step_count(const problem::Linear& problem, const Instance& instance);

// A tile for each cluster, which in a persistent kernel is those of its blocks together.
kernels::DenseSchedule schedule_of(const problem::Linear& problem, const Instance& instance,
                                   uint32_t cluster);

kernels::GroupedSchedule grouped_schedule_of(const problem::Linear& problem, const Instance& instance);

// A cluster lies within one GPC, so one of over 2 blocks idles a tenth of the multiprocessors, and one of
// over 4 as many again.
inline double usable_multiprocessors(uint32_t cluster, const DeviceFacts& facts) {
  return facts.multiprocessors * (1 - (cluster > 2 ? 0.1 : 0) - (cluster > 4 ? 0.1 : 0));
}

struct Launch {
  uint32_t blocks = 0;
  uint32_t least_shared_bytes = 0;  // to ask for, even if the kernel uses fewer
  // The runtime encodes each of these into its namesake in `args`.
  TensorMapSpec a{};
  std::array<TensorMapSpec, 2> w{};
  TensorMapSpec out{};
  TensorMapSpec a_scales{};
  kernels::sm90::Args args{};
  kernels::sm90::WeightSumArgs weight_sums{};  // this runs first, unless it has no rows
};

// A launch is `dependent` if it may start while the kernel before it drains.
Launch make_launch(const problem::Linear& problem, const Candidate& candidate, std::byte* workspace,
                   const DeviceFacts& facts, bool dependent);

}  // namespace narrowcast::matmul::sm90
