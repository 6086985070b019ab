// The fused operations' values, worked out in double precision.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "narrowcast/context.hpp"
#include "narrowcast/problem/operands.hpp"

namespace narrowcast::cpu_ref {

struct Input : problem::Source {
  std::vector<double> norm_factors{};

  // Adds to the residual, and measures the first rows for a norm.
  void prepare(const Context& context, uint32_t live_rows);

  // Also stores them, if the caller wants y.
  void compute(formats::Cell first, std::span<float> run) const;
};

}  // namespace narrowcast::cpu_ref
