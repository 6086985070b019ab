// Arguments that are nearly right: each is made valid, and then now and again spoiled.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tests/cpp/harness.hpp"
#include "tests/cpp/random_cases.hpp"

namespace narrowcast::test {

// Serves one call. Every view has exactly the memory that it claims, full of random bytes.
class Fuzzer {
 public:
  Fuzzer(Device device, uint32_t seed);

  Random random;

  template <class Enum>
  Enum spoiled(Enum value) {
    return slips() ? static_cast<Enum>(random.pick({random.between(0, 11), random.between(0, 255)})) : value;
  }
  Dims spoiled(Dims dims);
  Scheme spoiled(Scheme scheme);
  float spoiled(float value);

  Dims shape();
  DType float_type() { return random.pick({DType::bf16, DType::fp16, DType::fp32}); }
  TensorView view(const TensorLayout& layout);
  TensorView view(DType dtype, const Dims& shape) { return view({dtype, shape, contiguous_strides(shape)}); }
  TensorView sometimes(const TensorLayout& layout) {
    return view(random.one_in(3) ? layout : TensorLayout{});
  }
  QuantizedView quantized(const Dims& shape, const Scheme& scheme, DType offset = DType::none);
  std::span<std::byte> memory(size_t size);

  // Call it last. If a view was too large to allocate, its device does not exist, so only the checks run.
  Context context(size_t workspace_size);

  // A refusal must say why and write nothing, and no call may write a guard byte.
  ::testing::AssertionResult is_sound(const Status& status) const;

 private:
  struct Allocation {
    Buffer buffer;
    Bytes before;
  };

  bool slips() { return random.one_in(odds_); }
  int64_t wild_size();
  std::byte* allocate(size_t size, int element);

  Device device_;
  int odds_;
  bool backed_ = true;
  std::vector<Allocation> allocations_;
};

}  // namespace narrowcast::test
