#pragma once

#include <cstddef>

#include "narrowcast/plan/instances.hpp"
#include "narrowcast/plan/plan.hpp"

namespace narrowcast::plan {

// As `select`, among the kernels that can run `problem`. Only the family, width and packs of `wish` count.
size_t kernel_for(const problem::Quantize& problem, Instance wish, const DeviceFacts& facts,
                  const Choices& choices);

}  // namespace narrowcast::plan
