// The floor: a kernel that moves an operation's values and codes, and does nothing else.
// The benchmarks time it, and the installed C++ library does not hold it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/context.hpp"
#include "narrowcast/status.hpp"

namespace narrowcast::gpu {

// Each unit is 16 bytes of values and `code_bytes` of codes.
struct FloorArgs {
  std::byte* values = nullptr;
  std::byte* codes = nullptr;
  uint64_t units = 0;
  uint32_t code_bytes = 8;
  bool writes_values = false;
};

Status run_floor(const Context& context, const FloorArgs& args);

const void* floor_kernel(const FloorArgs& args);

}  // namespace narrowcast::gpu
