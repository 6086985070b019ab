// For a build without sm_90a, whose devices never offer this family.
#include "matmul/sm90/family.hpp"

namespace narrowcast::matmul::sm90 {

Status launch(const Context& /*context*/, const DeviceFacts& /*facts*/, const problem::Linear& /*problem*/,
              const Candidate& /*candidate*/) {
  return {StatusCode::unavailable, "this build has no sm90 matmuls; add 90a to NARROWCAST_ARCHITECTURES"};
}

}  // namespace narrowcast::matmul::sm90
