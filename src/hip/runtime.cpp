#include "gpu/runtime.hpp"

#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>

#include <array>
#include <string>

#include "gpu/device_guard.hpp"

namespace narrowcast::gpu {
namespace {

using Guard = DeviceGuard<hipGetDevice, hipSetDevice, hipGetLastError>;

// Also clears the error, so that the caller's next check does not take it for its own.
Status check(hipError_t error, const char* doing) {
  if (error == hipSuccess) return {};
  static_cast<void>(hipGetLastError());
  std::string message = std::string("HIP failed while ") + doing + ": " + hipGetErrorString(error);
  // Some runtimes load no code for any GPU once they meet one that the build lacks.
  if (error == hipErrorNoBinaryForGpu || error == hipErrorInvalidDeviceFunction) {
    message += "; use HIP_VISIBLE_DEVICES to hide any GPU that is not one of " NC_ARCHITECTURES;
  }
  return {StatusCode::device_error, message};
}

}  // namespace

const BuildInfo kBuild{NC_VERSION, "hip", NC_ARCHITECTURES, HIP_VERSION_MAJOR};

int device_count(std::string& why) {
  int count = 0;
  const hipError_t error = hipGetDeviceCount(&count);
  if (error == hipSuccess && count > 0) return count;
  static_cast<void>(hipGetLastError());
  why = std::string("HIP finds no GPU (") + hipGetErrorString(error) +
        "); this build needs an AMD GPU and ROCm " + std::to_string(kBuild.runtime_major);
  return 0;
}

Status query_facts(int device, DeviceFacts& facts) {
  hipDeviceProp_t properties{};
  NC_RETURN_IF_ERROR(check(hipGetDeviceProperties(&properties, device), "reading the GPU's properties"));
  const std::string full_name = properties.gcnArchName;  // as in "gfx942:sramecc+:xnack-"
  const std::string architecture = full_name.substr(0, full_name.find(':'));

  // Decided by name, since some HIP runtimes abort when asked about a kernel that they have no code for.
  const std::string built = " " NC_ARCHITECTURES " ";
  if (built.find(" " + architecture + " ") == std::string::npos) {
    return {StatusCode::unavailable, std::string(properties.name) + " is " + architecture +
                                         ", and this build has code only for " NC_ARCHITECTURES
                                         "; build narrowcast again with NARROWCAST_ARCHITECTURES=" +
                                         architecture};
  }
  facts = {.name = properties.name,
           .architecture = architecture,
           .multiprocessors = properties.multiProcessorCount,
           .threads_per_multiprocessor = properties.maxThreadsPerMultiProcessor,
           .wave_size = properties.warpSize,
           .native_fp8 = architecture == "gfx942" ? Format::e4m3fnuz : Format::e4m3,
           .fp8_matrix = architecture == "gfx942" || architecture == "gfx950",
           .shared_bytes_per_multiprocessor = properties.maxSharedMemoryPerMultiProcessor};
  return {};
}

Status launch(const LaunchRequest& request) {
  const Guard guard(request.device);
  NC_RETURN_IF_ERROR(check(guard.error(), "selecting the GPU"));
  std::array args{const_cast<void*>(request.args)};
  return check(hipLaunchKernel(request.kernel, dim3(request.blocks), dim3(request.threads), args.data(),
                               request.shared_bytes, static_cast<hipStream_t>(request.stream)),
               "launching a kernel");
}

}  // namespace narrowcast::gpu
