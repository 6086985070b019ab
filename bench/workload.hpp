// One operation on one shape: its buffers, its check and its timing. docs/performance.md gives the method.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "bench/command_line.hpp"
#include "bench/timing.hpp"
#include "support/buffer.hpp"
#include "support/platform.hpp"

namespace narrowcast::bench {

class Workload {
 public:
  Workload(Device device, Operation operation, Shape shape, DType dtype);

  // Throws if sampled rows differ from the reference's.
  void check(const plan::Choices& choices) const;

  // In microseconds for one call.
  double time(const plan::Choices& choices) const;
  double floor_time(bool plain_launch);

  size_t bytes_moved() const;

 private:
  void fill_values();

  Context context(const plan::Choices& choices) const;
  TensorView values(size_t copy) const;
  QuantizedView quantized(size_t copy) const;
  void run(const plan::Choices& choices, size_t copy, const TensorView& y = {}) const;
  void check_rows(int64_t first, int64_t count) const;
  support::Bytes read_band(const Rotation& part, int64_t first, const QuantizedLayout& band,
                           size_t size) const;
  double median_time(const std::function<void(size_t copy)>& call) const;

  Device device_;
  Operation operation_;
  DType dtype_;
  QuantizedLayout layout_;
  size_t value_bytes_;
  size_t copies_;
  support::gpu::Stream stream_;
  Rotation values_;
  Rotation codes_;
  Rotation scales_;
  Rotation zero_points_;
  std::vector<float> column_factors_;
  support::Buffer columns_;  // those, as a channel scale or an importance
  support::Buffer slots_;
  support::Buffer weight_;
  support::Buffer y_;  // which only the check asks for
  support::Buffer given_;
  support::Buffer global_scale_;
  support::Buffer workspace_;
  float amax_ = 0;  // of the first copy
  std::optional<double> floor_time_;
};

}  // namespace narrowcast::bench
