#pragma once

#include "cpu_ref/reference.hpp"
#include "gpu/backend.hpp"
#include "narrowcast/context.hpp"
#include "narrowcast/status.hpp"

namespace narrowcast::api {

template <class Problem>
Status dispatch(const Context& context, const Problem& problem) {
  if (context.device.is_gpu()) return gpu::run(context, problem);
  cpu_ref::run(context, problem);
  return {};
}

}  // namespace narrowcast::api
