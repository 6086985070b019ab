// For a build without sm_90a, whose planner never picks a Hopper kernel.
#include "gpu/runtime.hpp"

namespace narrowcast::gpu {

const bool kHasHopper = false;

Status launch_hopper(LaunchRequest /*request*/, plan::HopperLaunch& /*hopper*/) {
  return {StatusCode::unavailable, "this build has no Hopper matmuls; add 90a to NARROWCAST_ARCHITECTURES"};
}

}  // namespace narrowcast::gpu
