// Which kernels run, on what grids: pure functions of a problem and a device's facts.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "narrowcast/context.hpp"
#include "narrowcast/kernels/matmul/weights/arguments.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/problem/quantize.hpp"

namespace narrowcast::plan {

// Overrides that reach every kernel variant at a small size. No result depends on them. Zero leaves a
// choice to the planner, and a wish that no compiled kernel meets gets the nearest one.
struct Choices {
  bool general = false;       // no tuned kernels
  bool two_pass = false;      // a per-tensor scale, even where one block could hold the tensor
  bool whole_rows = false;    // one block for a row, even where there are few
  bool plain_launch = false;  // no dependent launch
  int width = 0;
  int packs = 0;
  int threads = 0;
  int partials = 0;
  int64_t blocks_per_launch = 0;
  std::vector<size_t>* launched = nullptr;  // gets each launch's index in its table
};

template <class Args>
struct Launch {
  size_t instance = 0;  // in its table of kernels
  uint32_t threads = 0;
  Args args{};
  uint32_t shared_bytes = 0;  // that are allocated at launch
};

// Partial maxima, a global scale, and the codes: at most three launches, in order.
class QuantizePlan {
 public:
  using Step = Launch<kernels::QuantizeArgs>;

  void add(const Step& step) { steps_[count_++] = step; }
  std::span<const Step> steps() const { return {steps_.data(), count_}; }

 private:
  std::array<Step, 3> steps_;
  size_t count_ = 0;
};

// Room for two-sided partial maxima, and to align them.
inline constexpr size_t kPartialsBytes =
    sizeof(uint32_t) * (2 * kernels::kMaxPartials + kernels::kPartialsPerLoad);

QuantizePlan make(const problem::Quantize& problem, std::byte* workspace, const DeviceFacts& facts,
                  const Choices& choices);
Launch<kernels::DequantizeArgs> make(const problem::Dequantize& problem, const DeviceFacts& facts,
                                     const Choices& choices);
Launch<kernels::CopyScalesArgs> make(const problem::CopyScales& problem, const DeviceFacts& facts,
                                     const Choices& choices);
Launch<kernels::FnuzCodesArgs> make(const problem::FnuzCodes& problem, const DeviceFacts& facts,
                                    const Choices& choices);
Launch<kernels::PrepackArgs> make(const problem::Prepack& problem);
Launch<kernels::ExpandArgs> make(const problem::Expand& problem);

// HIP allows fewer than 2^32 threads in a launch.
constexpr uint64_t blocks_per_launch(uint32_t threads, const Choices& choices) {
  return choices.blocks_per_launch > 0 ? choices.blocks_per_launch : (uint64_t{1} << 31) / threads;
}

}  // namespace narrowcast::plan
