// What every workload's timing shares. docs/performance.md gives the method.
#pragma once

#include <cstddef>
#include <functional>

#include "narrowcast/tensor.hpp"
#include "support/buffer.hpp"
#include "support/platform.hpp"

namespace narrowcast::bench {

// Several tensors of one size, which calls take in turn so that large ones come from memory, not cache.
class Rotation {
 public:
  Rotation() = default;
  Rotation(Device device, size_t bytes, size_t copies);

  static size_t copies_for(size_t bytes);

  std::byte* at(size_t call) const { return buffer.data() + call % copies_ * pitch_; }

  // Makes every copy equal to the first.
  void repeat_first() const { buffer.repeat(pitch_); }

  support::Buffer buffer;

 private:
  size_t pitch_ = 0;
  size_t copies_ = 1;
};

// A prime number of them, so that no two rows are alike.
const support::Bytes& normal_values(DType dtype);
// Fills with those from `first` on, which wrap round.
void fill_with_normal_values(const support::Buffer& buffer, DType dtype, int64_t first = 0);

// In microseconds for one call of a chain. Without a stream, on the CPU.
double median_time(const support::gpu::Stream& stream, size_t calls, const std::function<void(size_t)>& call);

}  // namespace narrowcast::bench
