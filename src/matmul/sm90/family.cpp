#include "matmul/sm90/family.hpp"

#include "matmul/sm90/cost.hpp"
#include "matmul/sm90/instances.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::matmul::sm90 {
namespace {

double fitted_microseconds(const problem::Linear& problem, const Candidate& candidate,
                           const DeviceFacts& facts) {
  return over_routings(problem, [&](Routing routing) {
    return microseconds(problem, candidate, facts, costs_for(problem), routing);
  });
}

WeightLayout weight_layout(const Scheme& scheme, bool has_offset) {
  const Decoding decoding = kernels::decoding_for(scheme.format, scheme.block.columns,
                                                  formats::scale_dtype(scheme.scale_format), has_offset);
  return decoding == Decoding::none ? WeightLayout::plain : WeightLayout::panels;
}

}  // namespace

constinit const Family kFamily{.name = "sm90",
                               .instances = kInstances.size(),
                               .runs_on = [](const DeviceFacts& facts) { return facts.hopper; },
                               .add_candidates = add_candidates,
                               .microseconds = fitted_microseconds,
                               .weight_layout = weight_layout,
                               .launch = launch,
                               .beats_library = true};

}  // namespace narrowcast::matmul::sm90
