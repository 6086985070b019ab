// Seeded calls over every shape, stride, option and kind of value.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>

#include "tests/cpp/harness.hpp"

namespace narrowcast::test {

class Random {
 public:
  explicit Random(uint32_t seed) : engine_(seed) {}

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % (high - low + 1));
  }
  bool one_in(int n) { return between(1, n) == 1; }

  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[engine_() % options.size()];
  }

  Bytes bytes(size_t count);

  // In runs of differing magnitude. With `extremes`, also zeros, subnormals, huge values, infinities and NaN.
  Values values(DType dtype, int64_t count, bool extremes);

  Scheme scheme();
  Dims shape(Block block);
  Placement placement();
  plan::Choices choices();
  Case call();
  void add_importance(Case& call);
  void add_slots(Case& call);

  // Codes and scales that no quantizer need ever produce.
  Result quantized(const Scheme& scheme, const Dims& shape);

 private:
  float extreme();
  void add_options(Case& call);

  std::mt19937 engine_;
};

}  // namespace narrowcast::test
