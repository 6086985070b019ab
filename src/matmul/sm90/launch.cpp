// Launches the sm90 matmuls.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "cuda/calls.hpp"
#include "gpu/launch.hpp"
#include "gpu/units.hpp"
#include "matmul/sm90/arguments.hpp"
#include "matmul/sm90/family.hpp"

namespace narrowcast::matmul::sm90 {
namespace {

using gpu::check;

// It is looked up at run time, so that the library loads where there is no driver.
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

Status encode(const TensorMapSpec& spec, kernels::sm90::TensorMap& map) {
  static const auto encoder = find_encoder();
  if (spec.address == 0) return {};
  if (encoder == nullptr) return {StatusCode::unavailable, "the CUDA driver has no tensor maps; update it"};
  const std::array box{spec.box_width, spec.box_rows, 1U};
  const std::array steps{1U, 1U, 1U};
  void* address =
      reinterpret_cast<void*>(spec.address);  // NOLINT(performance-no-int-to-ptr): it is never read here
  CUtensorMap encoded;
  const CUresult result = encoder(
      &encoded, spec.words ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, address,
      spec.sizes.data(), spec.strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      spec.words ? CU_TENSOR_MAP_SWIZZLE_NONE : swizzle_for(spec.box_width),
      spec.reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    return {StatusCode::device_error,
            "CUDA failed while encoding a tensor map: error " + std::to_string(result)};
  std::memcpy(map.opaque, &encoded, sizeof(map));
  return {};
}

}  // namespace

Status launch(const Context& context, const DeviceFacts& facts, const problem::Linear& problem,
              const Candidate& candidate) {
  if (std::vector<size_t>* launched = gpu::choices_of(context).launched)
    launched->push_back(candidate.instance);
  gpu::LaunchRequest request = gpu::request_for(context, facts);
  Launch planned = make_launch(problem, candidate, context.workspace.data(), facts, request.dependent);
  const gpu::Guard guard(request.device);
  NC_RETURN_IF_ERROR(check(guard.error(), "selecting the GPU"));
  const gpu::Kernel kernel = gpu::kernel_at<Instance>(candidate.instance);
  // The encoder needs the context that this gives a new thread.
  NC_RETURN_IF_ERROR(gpu::allow_shared_memory(
      {.device = request.device, .kernel = kernel.handle, .shared_bytes = kernel.shared_bytes}));
  kernels::sm90::Args& args = planned.args;
  NC_RETURN_IF_ERROR(encode(planned.a, args.a));
  NC_RETURN_IF_ERROR(encode(planned.w[0], args.w[0]));
  NC_RETURN_IF_ERROR(encode(planned.w[1], args.w[1]));
  NC_RETURN_IF_ERROR(encode(planned.out, args.out));
  NC_RETURN_IF_ERROR(encode(planned.a_scales, args.a_scales));

  if (planned.weight_sums.rows > 0) {
    request.kernel = weight_sums_kernel();
    request.args = &planned.weight_sums;
    request.threads = kernels::sm90::kWeightSumThreads;
    request.blocks = formats::ceil_div(planned.weight_sums.rows, request.threads / 32);
    NC_RETURN_IF_ERROR(gpu::launch(request));
  }
  request.kernel = kernel.handle;
  request.args = &args;
  request.blocks = planned.blocks;
  request.threads = kernel.threads;
  request.shared_bytes = std::max(kernel.shared_bytes, planned.least_shared_bytes);
  request.cluster = args.cluster;
  return gpu::launch(request);
}

}  // namespace narrowcast::matmul::sm90
