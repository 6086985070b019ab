// Compiles the kernels around a layer's grouped products, for nvcc, a HIP compiler or the simulator.
#include "gpu/runtime.hpp"
#include "narrowcast/kernels/experts/combine.hpp"
#include "narrowcast/kernels/experts/route.hpp"
#include "narrowcast/kernels/experts/sort.hpp"
#include "narrowcast/kernels/experts/spread.hpp"

namespace narrowcast::gpu {

const void* expert_kernel(size_t instance) {
  using namespace kernels;
  using device::kernel_handle;
  switch (static_cast<ExpertKernel>(instance)) {
    case ExpertKernel::route: return kernel_handle<RouteArgs, route_tokens<RouteArgs>>();
    case ExpertKernel::sort: return kernel_handle<SortArgs, sort_slots<SortArgs>>();
    case ExpertKernel::spread_tokens: return kernel_handle<SpreadArgs, spread_tokens<SpreadArgs>>();
    case ExpertKernel::combine_bf16: return kernel_handle<CombineArgs, combine_rows<DType::bf16>>();
    case ExpertKernel::combine_fp16: return kernel_handle<CombineArgs, combine_rows<DType::fp16>>();
    case ExpertKernel::combine_any: break;
  }
  return kernel_handle<CombineArgs, combine_rows<DType::none>>();
}

}  // namespace narrowcast::gpu
