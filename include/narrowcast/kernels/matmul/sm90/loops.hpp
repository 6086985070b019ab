#pragma once

#include <type_traits>

#include "narrowcast/kernels/matmul/sm90/fp8_weight_loop.hpp"
#include "narrowcast/kernels/matmul/sm90/main_loop.hpp"
#include "narrowcast/kernels/matmul/sm90/weight_only_loop.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
using LoopOf = std::conditional_t<!C::kWeightOnly, MainLoop<C>,
                                  std::conditional_t<C::kScalesTokens, Fp8WeightLoop<C>, WeightOnlyLoop<C>>>;

}  // namespace narrowcast::kernels::sm90
