// What a GPU runtime provides: src/cuda, src/hip, no_runtime.cpp, or the tests' simulator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "narrowcast/context.hpp"
#include "narrowcast/status.hpp"

namespace narrowcast::gpu {

extern const BuildInfo kBuild;

// Where there are none, `why` gets the reason and the remedy.
int device_count(std::string& why);

// For a device below device_count(). Fails if the build has no code for it.
Status query_facts(int device, DeviceFacts& facts);

struct LaunchRequest {
  int device = 0;
  void* stream = nullptr;
  const void* kernel = nullptr;
  const void* args = nullptr;
  uint32_t blocks = 0;
  uint32_t threads = 0;
  bool dependent = false;
  uint32_t shared_bytes = 0;  // that are allocated at launch
  uint32_t cluster = 1;       // blocks in each
};

// Leaves the thread's current device as it was.
Status launch(const LaunchRequest& request);

// The handle of an entry of plan::kInstances.
const void* kernel(size_t instance);

const void* prepack_kernel();

// The handle for an entry of kernels::kUnitOrders.
const void* expand_kernel(size_t instance);

// The handle of a kernels::ExpertKernel.
const void* expert_kernel(size_t instance);

}  // namespace narrowcast::gpu
