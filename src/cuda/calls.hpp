#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "gpu/device_guard.hpp"
#include "gpu/runtime.hpp"
#include "narrowcast/status.hpp"

namespace narrowcast::gpu {

using Guard = DeviceGuard<cudaGetDevice, cudaSetDevice, cudaGetLastError>;

// Also clears the error, so that the caller's next check does not take it for its own.
inline Status check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();
  return {StatusCode::device_error,
          std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(error)};
}

// Lets the request's kernel take its shared memory. The device must be current.
Status allow_shared_memory(const LaunchRequest& request);

}  // namespace narrowcast::gpu
