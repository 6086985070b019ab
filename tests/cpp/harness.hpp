// Describes a call by value, runs it on any device in poisoned and guarded memory, and returns every byte.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "narrowcast/narrowcast.hpp"
#include "narrowcast/plan/plan.hpp"
#include "support/buffer.hpp"
#include "support/platform.hpp"

namespace narrowcast::test {

using support::Buffer;
using support::Bytes;
using support::kPoison;
using support::require;

Bytes bytes_of(DType dtype, const std::vector<float>& values);
std::vector<float> floats_of(DType dtype, const Bytes& bytes);
int64_t element_count(const Dims& shape);

// Dense values of one type; absent by default.
struct Values {
  DType dtype = DType::none;
  Bytes bytes{};

  static Values of(DType dtype, const std::vector<float>& values) { return {dtype, bytes_of(dtype, values)}; }
};

// How rows lie in their buffer, in elements. The gaps are poison.
struct Placement {
  int64_t offset = 0;
  int64_t gap = 0;
};

struct Case {
  Scheme scheme{};
  Dims shape{};
  Values x{};
  Placement x_placement{};
  Placement code_placement{};
  std::optional<float> x_scale{};  // where x is FP8
  Values scale{};                  // in the scheme's layout, as zero_point is
  Values zero_point{};
  std::optional<float> scale_value{};
  std::optional<float> global_scale{};
  Values amax{};
  Values channel_scale{};
  std::optional<int32_t> num_rows{};
  plan::Choices choices{};
  Values importance{};      // [K], or a row for each matrix
  bool transposed = false;  // how a matrix x lies; its bytes above are still row by row

  // For `rows=`: a slot for each index of the first dimension, in an output of `slot_count`.
  std::optional<std::vector<int64_t>> slots{};
  int64_t slot_count = 0;
  bool narrow_slots = false;

  // For a fused call, where `shape` is that of y.
  std::optional<Activation> gate{};
  SwiGlu swiglu{};
  Values norm_weight{};
  Values residual{};
  float eps = 1e-6F;
  float weight_offset = 0;
  bool keeps_y = true;
};

std::ostream& operator<<(std::ostream& stream, const Case& call);

// A quantized tensor on the host, with dense codes.
struct Result {
  Scheme scheme{};
  Dims shape{};
  Bytes data{};
  Bytes scale{};
  Bytes zero_point{};
  Bytes global_scale{};
  Values offset{};
  Bytes y{};  // these two are a fused call's
  Bytes residual{};

  std::vector<float> scales() const;
};

::testing::AssertionResult same_bytes(const Bytes& actual, const Bytes& expected);
::testing::AssertionResult same_bytes(const Result& actual, const Result& expected);

Result run_quantize(Device device, const Case& call);
Bytes run_amax(Device device, const Case& call);
Bytes run_cast(Device device, const Case& call, bool saturate);
Bytes run_dequantize(Device device, const Result& q, DType dtype, const Case& placed = {});
Result run_with_layout(Device device, const Result& q, ScaleLayout layout, const Case& placed = {});
Result run_to_fnuz(Device device, const Result& q, const Case& placed = {});

// Whether a fused call gives the reference's bytes for its own y, whether it is asked for y or not.
::testing::AssertionResult quantizes_its_y(Device device, Case call);

// Runs a test on the CPU and every GPU, real or simulated. With none, GPU 0 is reported as skipped.
class OnDevice : public ::testing::TestWithParam<Device> {
 protected:
  void SetUp() override;
  static Device device() { return GetParam(); }
};

std::vector<Device> gpus();
std::vector<Device> all_devices();
std::string device_name(const ::testing::TestParamInfo<Device>& info);

}  // namespace narrowcast::test
