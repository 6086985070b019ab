// The family that takes any operands on any GPU. Its plans are named "portable".
#pragma once

#include <cstddef>

#include "matmul/family.hpp"
#include "narrowcast/kernels/matmul/general/arguments.hpp"
#include "narrowcast/plan/table.hpp"

namespace narrowcast::matmul::general {

using kernels::general::Instance;
using kernels::general::MmaType;

extern const Family kFamily;

inline constexpr auto kInstances = plan::make_table<Instance>([](auto add) {
  for (const MmaType type : {MmaType::int8, MmaType::fp8, MmaType::halves}) {
    add({.type = type, .tokens = 16, .channels = 32});
    add({.type = type, .tokens = 64, .channels = 128});
  }
});

// instantiate.cpp defines this, or absent.cpp in a build without a GPU compiler.
const void* kernel(size_t instance);

}  // namespace narrowcast::matmul::general
