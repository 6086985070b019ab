#pragma once

#include <cstdint>

namespace narrowcast::device {

// The kinds of matrix instruction. atoms.hpp has their layouts.
enum class MatrixUnit : uint8_t {
  none,
  mma_sync,  // sm_80 and up
  mfma,      // gfx90a, gfx942 and gfx950
  wmma11,    // gfx11
  wmma12,    // gfx1200 and gfx1201
};

// What a target offers. On a GPU this is a constant, so that tests of it cost nothing.
struct Isa {
  uint32_t wave_size = 32;
  bool wave_reduce = false;  // wave_max is one instruction
  bool ptx = false;          // packing to int8
  bool ptx_fp8 = false;      // sm_89 and up
  bool ptx_fp4 = false;      // the architecture-specific Blackwell targets
  bool amd_fnuz = false;     // gfx942, whose FP8 instructions mean the fnuz formats
  bool amd_ocp = false;      // gfx950 and gfx12, where the same instructions mean e4m3 and e5m2
  bool amd_fp4 = false;      // gfx950
  MatrixUnit matrix_unit = MatrixUnit::none;
};

inline constexpr uint32_t kMaxThreads = 1024;
inline constexpr uint32_t kMaxWaves = kMaxThreads / 32;

// When the next kernel may start its prologue. At once hides the most; but several kernels may then be
// waiting, which crowds each one's blocks onto a few multiprocessors.
enum class Next : uint8_t { at_once, after_wait };

// Registers that move to or from memory in as few accesses as their size allows.
template <int N>
struct alignas(N < 4 ? 4 * N : 16) Words {
  uint32_t word[N];
};

struct FloatPair {
  float low;
  float high;
};

}  // namespace narrowcast::device
