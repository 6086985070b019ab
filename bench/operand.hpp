// One side of a product, in copies that calls take in turn.
#pragma once

#include <cstddef>
#include <optional>

#include "bench/command_line.hpp"
#include "bench/timing.hpp"

namespace narrowcast::bench {

class Operand {
 public:
  // Quantizes `values` if there is a scheme.
  Operand(Device device, const std::optional<Scheme>& scheme, DType dtype, const Dims& shape,
          const support::Buffer& values, size_t copies = 1, bool prepacked = false);
  // Rows of normal values from `first_row` on. Any dimension before the rows continues them.
  Operand(Device device, const std::optional<Scheme>& scheme, DType dtype, const Dims& shape,
          int64_t first_row, size_t copies = 1, bool prepacked = false);

  Factor at(size_t call) const;
  size_t bytes() const { return layout_.data.bytes() + layout_.scale.bytes() + layout_.zero_point.bytes(); }

 private:
  QuantizedView view(size_t call) const;

  QuantizedLayout layout_;
  std::optional<PrepackedView> packed_;  // then in `codes_`
  Rotation codes_;
  Rotation scales_;
  Rotation zero_points_;
  support::Buffer global_scale_;
};

bool prepacks(Device device, const Product& product);

support::Buffer normal_buffer(Device device, DType dtype, int64_t first, const Dims& shape);

}  // namespace narrowcast::bench
