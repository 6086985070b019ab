// Kernels that only the tests of real GPUs need.
#pragma once

#include <cstddef>
#include <cstdint>

namespace narrowcast::test {

// Lets the next kernel start, idles, and only then copies `size` bytes. One block.
struct LateCopy {
  std::byte* to;
  const std::byte* from;
  uint32_t size;
};

const void* late_copy_kernel();

// Thread i takes the divisor with significand i, and counts the short divisions that differ from real ones:
// of every fp16 significand, and of as many scattered fp32 ones.
struct DivisionCheck {
  uint32_t* mismatches;
  uint32_t divisor_exponent_bits;
  uint32_t dividend_exponent_bits;
};

const void* division_check_kernel();

}  // namespace narrowcast::test
