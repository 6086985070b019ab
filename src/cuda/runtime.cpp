#include "gpu/runtime.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <utility>

#include "cuda/calls.hpp"

namespace narrowcast::gpu {
namespace {

// Asked for blocks that have a multiprocessor each, as the largest matmuls' do.
Status find_largest_cluster(int device, DeviceFacts& facts) {
  const auto bytes = static_cast<uint32_t>(facts.shared_bytes_per_multiprocessor / 2);
  NC_RETURN_IF_ERROR(
      allow_shared_memory({.device = device, .kernel = prepack_kernel(), .shared_bytes = bytes}));
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(facts.largest_cluster);
  config.blockDim = dim3(facts.wave_size);
  config.dynamicSmemBytes = bytes;
  int blocks = 0;
  const Status asked = check(cudaOccupancyMaxPotentialClusterSize(&blocks, prepack_kernel(), &config), "");
  facts.largest_cluster = asked.ok() ? std::clamp(blocks, 1, facts.largest_cluster) : 1;
  return {};
}

}  // namespace

const BuildInfo kBuild{NC_VERSION, "cuda", NC_ARCHITECTURES, CUDART_VERSION / 1000};

int device_count(std::string& why) {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess && count > 0) return count;
  cudaGetLastError();
  why = std::string("CUDA finds no GPU (") + cudaGetErrorString(error) +
        "); this build needs an NVIDIA GPU and " + "a driver for CUDA " +
        std::to_string(kBuild.runtime_major);
  return 0;
}

Status query_facts(int device, DeviceFacts& facts) {
  const Guard guard(device);
  NC_RETURN_IF_ERROR(check(guard.error(), "selecting the GPU"));
  cudaDeviceProp properties{};
  NC_RETURN_IF_ERROR(check(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties"));
  const std::string number = std::to_string(properties.major * 10 + properties.minor);

  cudaFuncAttributes code{};
  const cudaError_t error = cudaFuncGetAttributes(&code, kernel(0));
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    const std::string remedy = properties.major < 8
                                   ? "narrowcast needs sm_80 or later"
                                   : "build narrowcast again with NARROWCAST_ARCHITECTURES=" + number +
                                         (properties.major >= 9 ? "a" : "");
    return {StatusCode::unavailable, std::string(properties.name) + " is sm_" + number +
                                         ", and this build has code only for " NC_ARCHITECTURES "; " +
                                         remedy};
  }
  NC_RETURN_IF_ERROR(check(error, "loading the kernels"));

  facts = {.name = properties.name,
           .architecture = "sm_" + number,
           .multiprocessors = properties.multiProcessorCount,
           .threads_per_multiprocessor = properties.maxThreadsPerMultiProcessor,
           .wave_size = properties.warpSize,
           // Asked of the code, not the card: code for an older target does not wait for its predecessor.
           .dependent_launch = code.ptxVersion >= 90,
           .fp8_matrix = code.ptxVersion >= 89,
           .hopper = number == "90" && kBuild.architectures.find("sm_90a") != std::string_view::npos,
           .shared_bytes_per_multiprocessor = properties.sharedMemPerMultiprocessor};
  return facts.hopper ? find_largest_cluster(device, facts) : Status();
}

// This runs once for each thread and kernel, which also gives a new thread its context.
Status allow_shared_memory(const LaunchRequest& request) {
  thread_local std::set<std::pair<int, const void*>> allowed;
  if (request.shared_bytes == 0 || allowed.contains({request.device, request.kernel})) return {};
  // A kernel's launches may differ in size, so it is allowed all that a block can have.
  int most = 0;
  cudaFuncAttributes kernel{};
  const char* doing = "asking for shared memory";
  NC_RETURN_IF_ERROR(
      check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, request.device), doing));
  NC_RETURN_IF_ERROR(check(cudaFuncGetAttributes(&kernel, request.kernel), doing));
  most -= static_cast<int>(kernel.sharedSizeBytes);
  NC_RETURN_IF_ERROR(
      check(cudaFuncSetAttribute(request.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), doing));
  allowed.emplace(request.device, request.kernel);
  return {};
}

Status launch(const LaunchRequest& request) {
  const Guard guard(request.device);
  NC_RETURN_IF_ERROR(check(guard.error(), "selecting the GPU"));
  NC_RETURN_IF_ERROR(allow_shared_memory(request));
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(request.blocks);
  config.blockDim = dim3(request.threads);
  config.stream = static_cast<cudaStream_t>(request.stream);
  config.dynamicSmemBytes = request.shared_bytes;
  config.attrs = attributes.data();
  if (request.dependent) {
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (request.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {request.cluster, 1, 1};
  }
  std::array args{const_cast<void*>(request.args)};
  return check(cudaLaunchKernelExC(&config, request.kernel, args.data()), "launching a kernel");
}

}  // namespace narrowcast::gpu
