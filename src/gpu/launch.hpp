// What every operation needs to get from a plan to the runtime.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gpu/runtime.hpp"
#include "narrowcast/context.hpp"
#include "narrowcast/plan/plan.hpp"
#include "narrowcast/status.hpp"

namespace narrowcast::gpu {

// As gpu_facts, without the copy. The facts live as long as the process.
Status find_facts(int device, const DeviceFacts*& facts);

const plan::Choices& choices_of(const Context& context);

// Fills in the device, the stream and the launch mode.
LaunchRequest request_for(const Context& context, const DeviceFacts& facts);

// A grid that is too large for one launch takes several.
template <class Args>
Status launch_all(const Context& context, const DeviceFacts& facts, plan::Launch<Args> launch,
                  const void* kernel) {
  LaunchRequest request = request_for(context, facts);
  request.kernel = kernel;
  request.args = &launch.args;
  request.threads = launch.threads;
  request.shared_bytes = launch.shared_bytes;
  const plan::Choices& choices = choices_of(context);
  const uint64_t limit = plan::blocks_per_launch(launch.threads, choices);
  for (kernels::Grid& grid = launch.args.grid; grid.first_block < grid.blocks; grid.first_block += limit) {
    if (choices.launched != nullptr) choices.launched->push_back(launch.instance);
    request.blocks = static_cast<uint32_t>(std::min(limit, grid.blocks - grid.first_block));
    NC_RETURN_IF_ERROR(gpu::launch(request));
  }
  return {};
}

}  // namespace narrowcast::gpu
