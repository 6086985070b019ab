// The grids of the kernels around a layer's grouped products. Each launch's instance is a
// kernels::ExpertKernel.
#pragma once

#include "narrowcast/kernels/experts/arguments.hpp"
#include "narrowcast/plan/plan.hpp"

namespace narrowcast::plan {

Launch<kernels::RouteArgs> make(const problem::Route& problem, const DeviceFacts& facts);
Launch<kernels::SortArgs> make(const problem::Sort& problem, const DeviceFacts& facts);
Launch<kernels::SpreadArgs> make(const problem::Spread& problem, const DeviceFacts& facts);
Launch<kernels::CombineArgs> make(const problem::Combine& problem, const DeviceFacts& facts);

}  // namespace narrowcast::plan
