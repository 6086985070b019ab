// Launches the Hopper matmuls.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <cstring>
#include <set>
#include <utility>

#include "cuda/calls.hpp"
#include "cuda/hopper_kernels.hpp"
#include "gpu/runtime.hpp"
#include "gpu/shares.hpp"

namespace narrowcast::gpu {
namespace {

HopperKernel hopper_kernel(size_t instance) {
  constexpr auto kLookups = []<size_t... Share>(std::index_sequence<Share...>) {
    return std::array{&hopper_kernel_in_share<Share>...};
  }(std::make_index_sequence<kShares>());
  return kLookups[instance % kShares](instance / kShares);
}

// Looked up at run time, so that the library loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* address = nullptr;
  constexpr const char* kName = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 13000
  const cudaError_t error = cudaGetDriverEntryPointByVersion(kName, &address, 12000, cudaEnableDefault);
#else
  const cudaError_t error = cudaGetDriverEntryPoint(kName, &address, cudaEnableDefault);
#endif
  return check(error, "").ok() ? reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(address) : nullptr;
}

CUtensorMapSwizzle swizzle_for(uint32_t row_bytes) {
  switch (row_bytes) {
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    default: return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

Status encode(const plan::TensorMapSpec& spec, kernels::sm90::TensorMap& map) {
  static const auto encoder = find_encoder();
  if (spec.data == nullptr) return {};
  if (encoder == nullptr) return {StatusCode::unavailable, "the CUDA driver has no tensor maps; update it"};
  const std::array box{spec.box_width, spec.box_rows, 1U};
  const std::array steps{1U, 1U, 1U};
  CUtensorMap encoded;
  const CUresult result = encoder(
      &encoded, spec.words ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 3,
      const_cast<void*>(spec.data), spec.sizes.data(), spec.strides.data(), box.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, spec.words ? CU_TENSOR_MAP_SWIZZLE_NONE : swizzle_for(spec.box_width),
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    return {StatusCode::device_error,
            "CUDA failed while encoding a tensor map: error " + std::to_string(result)};
  std::memcpy(map.opaque, &encoded, sizeof(map));
  return {};
}

// Once for each thread, which also gives a new thread the context that the encoder needs.
Status allow_shared_memory(int device, const HopperKernel& kernel) {
  thread_local std::set<std::pair<int, const void*>> allowed;
  if (allowed.contains({device, kernel.handle})) return {};
  NC_RETURN_IF_ERROR(check(cudaFuncSetAttribute(kernel.handle, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                static_cast<int>(kernel.shared_bytes)),
                           "asking for shared memory"));
  allowed.emplace(device, kernel.handle);
  return {};
}

}  // namespace

const bool kHasHopper = true;

Status launch_hopper(LaunchRequest request, plan::HopperLaunch& hopper) {
  const Guard guard(request.device);
  NC_RETURN_IF_ERROR(check(guard.error(), "selecting the GPU"));
  const HopperKernel kernel = hopper_kernel(hopper.instance);
  NC_RETURN_IF_ERROR(allow_shared_memory(request.device, kernel));
  kernels::sm90::Args& args = hopper.args;
  const std::array maps{&args.a, &args.w[0], &args.w[1], &args.out, &args.a_scales};
  for (size_t i = 0; i < maps.size(); ++i) NC_RETURN_IF_ERROR(encode(hopper.maps[i], *maps[i]));

  if (hopper.weight_sums.rows > 0) {
    request.kernel = weight_sums_kernel();
    request.args = &hopper.weight_sums;
    request.threads = kernels::sm90::kWeightSumThreads;
    request.blocks = formats::ceil_div(hopper.weight_sums.rows, request.threads / 32);
    NC_RETURN_IF_ERROR(launch(request));
  }
  request.kernel = kernel.handle;
  request.args = &args;
  request.blocks = hopper.blocks;
  request.threads = kernel.threads;
  request.shared_bytes = kernel.shared_bytes;
  request.cluster = args.cluster;
  return launch(request);
}

}  // namespace narrowcast::gpu
