// The runtime of a build without a GPU compiler. With no devices, nothing but device_count is reached.
#include "gpu/runtime.hpp"

namespace narrowcast::gpu {
namespace {

constexpr const char* kWhy =
    "narrowcast was built without a GPU back end; put nvcc or a HIP compiler on PATH and build it again";

}  // namespace

const BuildInfo kBuild{NC_VERSION, "none", "", 0};

int device_count(std::string& why) {
  why = kWhy;
  return 0;
}

Status query_facts(int /*device*/, DeviceFacts& /*facts*/) { return {StatusCode::unavailable, kWhy}; }
Status launch(const LaunchRequest& /*request*/) { return {StatusCode::unavailable, kWhy}; }
const void* kernel(size_t /*instance*/) { return nullptr; }
const void* prepack_kernel() { return nullptr; }
const void* expand_kernel(size_t /*instance*/) { return nullptr; }
const void* expert_kernel(size_t /*instance*/) { return nullptr; }

}  // namespace narrowcast::gpu
