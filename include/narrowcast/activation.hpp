#pragma once

#include <cstdint>
#include <string_view>

namespace narrowcast {

enum class Activation : uint8_t { identity, relu, gelu, gelu_tanh, silu };

std::string_view name(Activation activation);

}  // namespace narrowcast
