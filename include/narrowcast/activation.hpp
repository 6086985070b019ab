// The functions that follow a product, or that gate one. docs/numerics.md gives their formulas.
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

namespace narrowcast {

// Exported programs hold these numbers, so a new one goes at the end.
enum class Activation : uint8_t {
  identity,
  relu,
  gelu,
  gelu_tanh,
  silu,
  relu2,   // relu(x)²
  swiglu,  // for gates alone; it takes the numbers of a SwiGlu
};

// Empty for a value outside the enumeration.
constexpr std::string_view name(Activation activation) {
  switch (activation) {
    case Activation::identity: return "identity";
    case Activation::relu: return "relu";
    case Activation::gelu: return "gelu";
    case Activation::gelu_tanh: return "gelu_tanh";
    case Activation::silu: return "silu";
    case Activation::relu2: return "relu2";
    case Activation::swiglu: return "swiglu";
  }
  return {};
}

inline constexpr int kActivationCount = [] {
  int count = 0;
  while (!name(static_cast<Activation>(count)).empty()) ++count;
  return count;
}();

// With g = min(gate, limit), the result is g × sigmoid(alpha × g) × (clamp(up, -limit, limit) + up_offset).
struct SwiGlu {
  float alpha = 1;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;

  constexpr bool operator==(const SwiGlu&) const = default;
};

}  // namespace narrowcast
