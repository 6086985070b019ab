// Models of the matrix instructions, D = A x B. layout_test.cpp holds them to the vendors' tables.
#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "narrowcast/formats/scalar.hpp"
#include "tests/simulator/instructions.hpp"
#include "tests/simulator/machine.hpp"
#include "tests/simulator/shared_memory.hpp"

namespace narrowcast::simulator {
namespace {

using device::MatrixUnit;

// A has 16 rows.
struct Sizes {
  uint32_t columns;
  uint32_t depth;
};

struct Place {
  uint32_t lane;
  uint32_t byte;  // from the start of that operand's first register
};

Sizes sizes_of(MatrixUnit unit, uint32_t element_bytes) {
  if (unit == MatrixUnit::mma_sync) return {8, 32 / element_bytes};
  return {16, unit == MatrixUnit::mfma ? 32 / element_bytes : 16};
}

Place place_in_a(MatrixUnit unit, uint32_t element_bytes, uint32_t i, uint32_t k) {
  const uint32_t byte = k * element_bytes;
  if (unit == MatrixUnit::mma_sync) return {i % 8 * 4 + byte / 4 % 4, (byte / 16 * 2 + i / 8) * 4 + byte % 4};
  if (unit == MatrixUnit::wmma11) return {i, byte};
  if (unit == MatrixUnit::mfma) return {byte / 8 * 16 + i, byte % 8};
  return {byte / 8 % 2 * 16 + i, byte / 16 * 8 + byte % 8};
}

Place place_in_b(MatrixUnit unit, uint32_t element_bytes, uint32_t k, uint32_t j) {
  const uint32_t byte = k * element_bytes;
  if (unit == MatrixUnit::mma_sync) return {j * 4 + byte / 4 % 4, byte / 16 * 4 + byte % 4};
  return place_in_a(unit, element_bytes, j, k);
}

Place place_in_d(MatrixUnit unit, uint32_t i, uint32_t j) {
  if (unit == MatrixUnit::mma_sync) return {i % 8 * 4 + j / 2, (i / 8 * 2 + j % 2) * 4};
  if (unit == MatrixUnit::mfma) return {i / 4 * 16 + j, i % 4 * 4};
  if (unit == MatrixUnit::wmma11) return {i % 2 * 16 + j, i / 2 * 4};
  return {i / 8 * 16 + j, i % 8 * 4};
}

constexpr uint32_t kRows = 16;
constexpr uint32_t kMostDepth = 32;
constexpr uint32_t kFirstOfB = 8;  // among the registers that a lane gives

const double* values_of(DType dtype) {
  static std::array<std::vector<double>, 16> tables;
  std::vector<double>& table = tables.at(static_cast<size_t>(dtype));
  for (auto code = static_cast<uint32_t>(table.size()); code < 1U << 8 * size_of(dtype); ++code)
    table.push_back(dtype == DType::int8 ? static_cast<int8_t>(code)
                                         : double{formats::to_float(dtype, code)});
  return table.data();
}

using WaveProducts = std::array<std::array<double, 8>, 64>;

// Most of a simulated product's time is here, so it runs once for the wave, and without sanitizers.
[[gnu::no_sanitize("address", "undefined")]] void multiply_for_wave(DType dtype, const Registers* lanes,
                                                                    WaveProducts& products) {
  const MatrixUnit unit = position.isa.matrix_unit;
  const uint32_t bytes = size_of(dtype);
  const Sizes sizes = sizes_of(unit, bytes);
  const double* values = values_of(dtype);
  const auto value_at = [&](Place place, uint32_t first) {
    return values[lanes[place.lane][first + place.byte / 4] >> place.byte % 4 * 8 & ((1U << 8 * bytes) - 1)];
  };
  double b[kMostDepth][kRows]{};
  for (uint32_t k = 0; k < sizes.depth; ++k) {
    for (uint32_t j = 0; j < sizes.columns; ++j) b[k][j] = value_at(place_in_b(unit, bytes, k, j), kFirstOfB);
  }
  for (uint32_t i = 0; i < kRows; ++i) {
    double row[kRows]{};
    for (uint32_t k = 0; k < sizes.depth; ++k) {
      const double a = value_at(place_in_a(unit, bytes, i, k), 0);
      for (uint32_t j = 0; j < kRows; ++j) row[j] += a * b[k][j];
    }
    for (uint32_t j = 0; j < sizes.columns; ++j) {
      const Place place = place_in_d(unit, i, j);
      products[place.lane][place.byte / 4] = row[j];
    }
  }
}

void multiply(bool offered, DType dtype, std::span<const uint32_t> a, std::span<const uint32_t> b,
              std::span<uint32_t> sums) {
  const device::Isa& isa = position.isa;
  const bool ocp = dtype == DType::e4m3 || dtype == DType::e5m2;
  if (!offered || (dtype == DType::e4m3fnuz ? !isa.amd_fnuz : ocp && !isa.ptx_fp8 && !isa.amd_ocp))
    fault("the target lacks this matrix instruction");
  Registers own{};
  std::ranges::copy(a, own.begin());
  std::ranges::copy(b, own.begin() + kFirstOfB);
  const auto lanes = simulator::exchange(own, std::source_location::current());
  const uint32_t lane = position.thread % isa.wave_size;
  if (isa.matrix_unit == MatrixUnit::wmma11 && lanes[lane] != lanes[lane ^ 16])
    fault("the halves of a wave give WMMA different operands");

  // The first lane goes on first, and the last has gone on before another wave runs.
  static WaveProducts products;
  if (lane == 0) multiply_for_wave(dtype, lanes.data(), products);
  for (size_t i = 0; i < sums.size(); ++i) {
    sums[i] = dtype == DType::int8
                  ? sums[i] + static_cast<int32_t>(products[lane][i])
                  : formats::bits_of(static_cast<float>(formats::float_of(sums[i]) + products[lane][i]));
  }
}

}  // namespace
}  // namespace narrowcast::simulator

namespace narrowcast::device {

using simulator::position;

Words<4> ptx::mma(DType dtype, const Words<4>& a, const Words<2>& b, Words<4> c) {
  simulator::multiply(position.isa.ptx, dtype, a.word, b.word, c.word);
  return c;
}

Words<4> amdgcn::mfma(DType dtype, const Words<2>& a, const Words<2>& b, Words<4> c) {
  simulator::multiply(position.isa.matrix_unit == MatrixUnit::mfma, dtype, a.word, b.word, c.word);
  return c;
}

void amdgcn::wmma(DType dtype, std::span<const uint32_t> a, std::span<const uint32_t> b, Words<8>& c) {
  const MatrixUnit unit = a.size() == size_t{4} * size_of(dtype) ? MatrixUnit::wmma11 : MatrixUnit::wmma12;
  simulator::multiply(position.isa.matrix_unit == unit, dtype, a, b, c.word);
}

// Register i of lane l gets the pair l % 4 of row l / 4 of matrix i, whose address lane 8 i + l / 4 gave.
Words<4> ptx::ldmatrix(const void* row) {
  Words<4> own{};
  simulator::read_shared(row, &own, sizeof(own));
  const auto lanes = simulator::exchange({own.word[0], own.word[1], own.word[2], own.word[3]},
                                         std::source_location::current());
  const uint32_t lane = position.thread % 32;
  for (uint32_t i = 0; i < 4; ++i) own.word[i] = lanes[8 * i + lane / 4][lane % 4];
  return own;
}

}  // namespace narrowcast::device
