#include "gpu/runtime.hpp"
#include "gpu/units.hpp"
#include "narrowcast/plan/instances.hpp"

namespace narrowcast::gpu {

const void* kernel(size_t instance) { return kernel_at<kernels::Instance>(instance).handle; }

}  // namespace narrowcast::gpu
