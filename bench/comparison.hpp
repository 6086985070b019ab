// Holds a sample of a result to the CPU reference's.
#pragma once

#include <cmath>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "support/buffer.hpp"

namespace narrowcast::bench {

// The last channels of N start here, on a scale tile.
inline int64_t corner_of(int64_t n) { return (n - 1) / 128 * 128; }

inline void append_floats(DType dtype, std::span<const uint8_t> bytes, std::vector<float>& values) {
  const size_t size = size_of(dtype);
  for (size_t offset = 0; offset < bytes.size(); offset += size) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[offset], size);
    values.push_back(formats::to_float(dtype, bits));
  }
}

// `limit` is a share of the expected values' 2-norm.
inline void require_close(const std::vector<float>& actual, const std::vector<float>& expected,
                          double limit) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  if (!(std::sqrt(error) <= limit * std::sqrt(norm)))
    throw std::runtime_error("the result differs from the reference's by " +
                             std::to_string(std::sqrt(error / norm)));
}

}  // namespace narrowcast::bench
