// Which matmul kernel runs, and with what arguments: pure functions of a problem and a device's facts.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "narrowcast/context.hpp"
#include "narrowcast/formats/linear_problem.hpp"
#include "narrowcast/kernels/linear/arguments.hpp"
#include "narrowcast/kernels/sm90/arguments.hpp"
#include "narrowcast/plan/plan.hpp"
#include "narrowcast/tuning.hpp"

namespace narrowcast::plan {

struct Candidate {
  LinearPlan plan{};
  size_t instance = 0;  // in kPortableInstances or kHopperInstances
  float microseconds = 0;
};

// Every plan that can run the problem, with the cost model's estimate. There is always one.
std::vector<Candidate> candidates(const formats::LinearProblem& problem, const DeviceFacts& facts);

TuningKey tuning_key(const formats::LinearProblem& problem, const DeviceFacts& facts);

// For the weights' row sums, and to align them. With more rows than this allows, the portable kernel runs.
inline constexpr size_t kMaxLinearWorkspace = size_t{32} << 20;
constexpr uint64_t weight_sum_bytes(uint64_t rows) { return (rows + 1) * sizeof(float); }

Launch<kernels::PortableArgs> make_portable(const formats::LinearProblem& problem,
                                            const Candidate& candidate);

Launch<kernels::PrepackArgs> make_prepack(const formats::PrepackProblem& problem);

// For a prepacked weight whose groups have this width, or -1. `shift` is none if it has no shifts.
kernels::sm90::Decoding decoding_for(Format format, int group, DType scale, DType shift);

// A [batches, rows, bytes] tensor, and the box that TMA moves. Absent if `data` is null.
struct TensorMapSpec {
  const void* data = nullptr;
  std::array<uint64_t, 3> sizes{};    // from the innermost
  std::array<uint64_t, 2> strides{};  // of rows and batches
  uint32_t box_width = 0;
  uint32_t box_rows = 0;
  bool words = false;  // the innermost size, and the box's, count fp32 values and not bytes
};

struct HopperLaunch {
  size_t instance = 0;
  uint32_t blocks = 0;
  std::array<TensorMapSpec, 5>
      maps{};  // a, both weights, out and a's scales, which the runtime encodes into `args`
  kernels::sm90::Args args{};
  kernels::sm90::WeightSumArgs weight_sums{};  // runs first, unless it has no rows
};

HopperLaunch make_hopper(const formats::LinearProblem& problem, const Candidate& candidate,
                         std::byte* workspace, const DeviceFacts& facts, const Choices& choices);

}  // namespace narrowcast::plan
