// The models of the matrix instructions against the vendors' tables. The models go from an element to its
// register, and these tables go the other way. They are the PTX manual's "Matrix Fragments" for m16n8k16 and
// m16n8k32, and the "register to matrix element mapping" of AMD's Matrix Instruction Calculator for CDNA2,
// CDNA3, RDNA3 and RDNA4.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <span>

#include "narrowcast/device/device.hpp"
#include "narrowcast/formats/scale_grid.hpp"

namespace narrowcast {
namespace {

using device::MatrixUnit;
using formats::Cell;

// An index counts a lane's elements, from the low bits of its first register.
using Table = Cell (*)(uint32_t lane, uint32_t index);

struct Instruction {
  const char* name;
  MatrixUnit unit;
  DType dtype;
  uint32_t depth;
  Table a;
  Table d;
  Table b = nullptr;  // as [j, k]; on AMD it is as A's
};

Cell ptx_d(uint32_t lane, uint32_t i) { return {lane / 4 + (i < 2 ? 0 : 8), lane % 4 * 2 + (i & 1)}; }
Cell cdna_d(uint32_t lane, uint32_t i) { return {4 * (lane / 16) + i, lane % 16}; }
Cell rdna3_a(uint32_t lane, uint32_t i) { return {lane % 16, i}; }
Cell rdna3_d(uint32_t lane, uint32_t i) { return {2 * i + lane / 16, lane % 16}; }
Cell rdna4_d(uint32_t lane, uint32_t i) { return {8 * (lane / 16) + i, lane % 16}; }
Cell eight_a_lane(uint32_t lane, uint32_t i) { return {lane % 16, 8 * (lane / 16) + i}; }

constexpr std::array kInstructions{
    Instruction{
        "m16n8k16", MatrixUnit::mma_sync, DType::bf16, 16,
        [](uint32_t lane, uint32_t i) {
          return Cell{lane / 4 + (i < 2 || (4 <= i && i < 6) ? 0 : 8),
                      lane % 4 * 2 + (i & 1) + (i < 4 ? 0 : 8)};
        },
        ptx_d,
        [](uint32_t lane, uint32_t i) { return Cell{lane / 4, lane % 4 * 2 + (i & 1) + (i < 2 ? 0 : 8)}; }},
    Instruction{
        "m16n8k32", MatrixUnit::mma_sync, DType::int8, 32,
        [](uint32_t lane, uint32_t i) {
          return Cell{lane / 4 + (i < 4 || (8 <= i && i < 12) ? 0 : 8),
                      lane % 4 * 4 + (i & 3) + (i < 8 ? 0 : 16)};
        },
        ptx_d,
        [](uint32_t lane, uint32_t i) { return Cell{lane / 4, lane % 4 * 4 + (i & 3) + (i < 4 ? 0 : 16)}; }},
    Instruction{"CDNA, 16 bits", MatrixUnit::mfma, DType::bf16, 16,
                [](uint32_t lane, uint32_t i) { return Cell{lane % 16, 4 * (lane / 16) + i}; }, cdna_d},
    Instruction{"CDNA, 8 bits", MatrixUnit::mfma, DType::int8, 32, eight_a_lane, cdna_d},
    Instruction{"RDNA3, 16 bits", MatrixUnit::wmma11, DType::bf16, 16, rdna3_a, rdna3_d},
    Instruction{"RDNA3, 8 bits", MatrixUnit::wmma11, DType::int8, 16, rdna3_a, rdna3_d},
    Instruction{
        "RDNA4, 16 bits", MatrixUnit::wmma12, DType::bf16, 16,
        [](uint32_t lane, uint32_t i) { return Cell{lane % 16, 8 * (i / 4) + 4 * (lane / 16) + i % 4}; },
        rdna4_d},
    Instruction{"RDNA4, 8 bits", MatrixUnit::wmma12, DType::int8, 16, eight_a_lane, rdna4_d}};

int a_at(Cell cell) { return static_cast<int>((cell.row * 37 + cell.column * cell.column * 11) % 101) - 50; }
int b_at(Cell cell) { return static_cast<int>((cell.row * cell.row * 13 + cell.column * 29) % 97) - 48; }

void multiply_and_compare(const void* args) {
  const auto& instruction = *static_cast<const Instruction*>(args);
  const uint32_t lane = device::thread_index();
  const uint32_t size = size_of(instruction.dtype);
  const auto registers = [&](Table table, int (*value)(Cell)) {
    std::array<uint32_t, 8> words{};
    for (uint32_t i = 0; i < 16; ++i) {
      const int number = value(table(lane, i));
      const uint32_t bits =
          size == 1 ? number & 0xFF : formats::from_float(DType::bf16, static_cast<float>(number));
      words.at(i * size / 4) |= bits << i * size % 4 * 8;
    }
    return words;
  };
  const auto a = registers(instruction.a, a_at);
  const auto b = registers(instruction.b != nullptr ? instruction.b : instruction.a, b_at);
  device::wait_for_inputs();

  device::Words<8> sums{};
  const bool wmma = instruction.unit >= MatrixUnit::wmma11;
  if (wmma) {
    const size_t words = size_t{size} * (instruction.unit == MatrixUnit::wmma11 ? 4 : 2);
    device::amdgcn::wmma(instruction.dtype, std::span(a).first(words), std::span(b).first(words), sums);
  } else {
    const device::Words<4> four =
        instruction.unit == MatrixUnit::mfma
            ? device::amdgcn::mfma(instruction.dtype, {{a[0], a[1]}}, {{b[0], b[1]}}, {})
            : device::ptx::mma(instruction.dtype, {{a[0], a[1], a[2], a[3]}}, {{b[0], b[1]}}, {});
    std::ranges::copy(four.word, sums.word);
  }
  for (uint32_t i = 0; i < (wmma ? 8U : 4U); ++i) {
    const Cell cell = instruction.d(lane, i);
    int expected = 0;
    for (uint32_t k = 0; k < instruction.depth; ++k) expected += a_at({cell.row, k}) * b_at({cell.column, k});
    EXPECT_EQ(size == 1 ? static_cast<int>(sums.word[i]) : static_cast<int>(formats::float_of(sums.word[i])),
              expected)
        << instruction.name << ", lane " << lane << ", register " << i;
  }
}

TEST(SimulatedInstructions, MultiplyWhatTheVendorsTablesSay) {
  for (const Instruction& each : kInstructions) {
    const device::Isa isa{.wave_size = each.unit == MatrixUnit::mfma ? 64U : 32U,
                          .ptx = each.unit == MatrixUnit::mma_sync,
                          .matrix_unit = each.unit};
    EXPECT_EQ(simulator::run(isa, multiply_and_compare, &each, 1, isa.wave_size), "") << each.name;
  }
}

}  // namespace
}  // namespace narrowcast
