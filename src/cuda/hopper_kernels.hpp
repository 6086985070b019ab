// The Hopper matmuls, dealt out to kShares compilations of instantiate_hopper.cpp.
#pragma once

#include <cstddef>
#include <cstdint>

namespace narrowcast::gpu {

struct HopperKernel {
  const void* handle;
  uint32_t threads;
  uint32_t shared_bytes;
};

template <size_t Share>
HopperKernel hopper_kernel_in_share(size_t position);

const void* weight_sums_kernel();

}  // namespace narrowcast::gpu
