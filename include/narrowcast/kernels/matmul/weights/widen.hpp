// Any codes to 16-bit values, through fp32.
#pragma once

#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/kernels/matmul/epilogue/value.hpp"

namespace narrowcast::kernels {

// Eight codes to 16-bit values, of which those from `count` on are zero.
NC_DEVICE device::Words<4> widen_vector(const device::Words<4>& codes, Format format,
                                        const ScaleAndOffset& meaning, uint32_t count, DType dtype) {
  float values[8];
  device::decode(format, codes.word[0] | uint64_t{codes.word[1]} << 32, values);
  NC_UNROLL
  for (uint32_t i = 0; i < 8; ++i) values[i] = i < count ? (values[i] + meaning.offset) * meaning.scale : 0;
  device::Words<4> vector{};
  NC_UNROLL
  for (int i = 0; i < 4; ++i) {
    vector.word[i] = dtype == DType::bf16
                         ? device::pack_halves<DType::bf16>(values[2 * i], values[2 * i + 1])
                         : device::pack_halves<DType::fp16>(values[2 * i], values[2 * i + 1]);
  }
  return vector;
}

}  // namespace narrowcast::kernels
