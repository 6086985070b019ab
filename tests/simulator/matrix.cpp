// Models of the matrix instructions, by the register layouts in the PTX and CDNA manuals.
#include <array>
#include <cstdint>

#include "narrowcast/formats/scalar.hpp"
#include "tests/simulator/instructions.hpp"
#include "tests/simulator/machine.hpp"

namespace narrowcast::device {
namespace {

using simulator::position;

// A row or a column: 32 bytes, in the order of K.
using Line = std::array<uint32_t, 8>;

uint32_t add_products(DType dtype, uint32_t sum, const Line& a, const Line& b) {
  const int bits = 8 * size_of(dtype);
  const auto element = [&](const Line& line, int bit) {
    const uint32_t code = line[bit / 32] >> (bit % 32) & ((1U << bits) - 1);
    return dtype == DType::int8 ? static_cast<int8_t>(code) : double{formats::to_float(dtype, code)};
  };
  double products = 0;
  for (int bit = 0; bit < 256; bit += bits) products += element(a, bit) * element(b, bit);
  if (dtype == DType::int8) return sum + static_cast<int32_t>(products);
  return formats::bits_of(static_cast<float>(formats::float_of(sum) + products));
}

void require_type(DType dtype, bool ocp, bool fnuz) {
  const bool offered =
      dtype == DType::e4m3fnuz ? fnuz : ocp || (dtype != DType::e4m3 && dtype != DType::e5m2);
  if (!offered) simulator::fault("the target has no matrix instruction for this type");
}

}  // namespace

Words<4> ptx::mma(DType dtype, const Words<4>& a, const Words<2>& b, Words<4> c) {
  require_type(dtype, position.isa.ptx_fp8, false);
  const auto lanes = simulator::exchange({a.word[0], a.word[1], a.word[2], a.word[3], b.word[0], b.word[1]},
                                         std::source_location::current());
  const uint32_t lane = position.thread % 32;
  for (uint32_t sum = 0; sum < 4; ++sum) {
    Line row{};
    Line column{};
    for (uint32_t word = 0; word < 8; ++word) {
      row[word] = lanes[lane / 4 * 4 + word % 4][word / 4 * 2 + sum / 2];
      column[word] = lanes[(lane % 4 * 2 + sum % 2) * 4 + word % 4][4 + word / 4];
    }
    c.word[sum] = add_products(dtype, c.word[sum], row, column);
  }
  return c;
}

Words<4> amdgcn::mfma(DType dtype, const Words<2>& a, const Words<2>& b, Words<4> c) {
  require_type(dtype, position.isa.amd_ocp, position.isa.amd_fnuz);
  const auto lanes =
      simulator::exchange({a.word[0], a.word[1], b.word[0], b.word[1]}, std::source_location::current());
  const uint32_t lane = position.thread % 64;
  for (uint32_t sum = 0; sum < 4; ++sum) {
    Line row{};
    Line column{};
    for (uint32_t word = 0; word < 8; ++word) {
      row[word] = lanes[word / 2 * 16 + lane / 16 * 4 + sum][word % 2];
      column[word] = lanes[word / 2 * 16 + lane % 16][2 + word % 2];
    }
    c.word[sum] = add_products(dtype, c.word[sum], row, column);
  }
  return c;
}

}  // namespace narrowcast::device
