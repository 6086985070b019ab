// Each matrix unit as a type with one interface: a wave multiplies 2 x kLines channels by kLines tokens, over
// 64 bytes of K. The order of K within those bytes is free, so long as both sides pair them up alike.
//
//   unit       lanes   a lane's line   its quarters of K     its tokens of the sums
//   mma_sync   32      lane / 4        lane % 4              2 (lane % 4) + i     i < 2
//   mfma       64      lane % 16       lane / 16             4 (lane / 16) + i    i < 4
//   wmma11     32      lane % 16       all four              2 i + lane / 16      i < 8
//   wmma12     32      lane % 16       2 (lane / 16) + 0, 1  8 (lane / 16) + i    i < 8
//
// A lane gives its quarters of token `line`, and of channels 2 line and 2 line + 1. It gets the sums of those
// two channels.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/reduce.hpp"

namespace narrowcast::device {

// Whether the target's matrix unit takes this type as it is.
NC_DEVICE bool multiplies(DType dtype) {
  if (dtype == DType::e4m3fnuz) return isa().amd_fnuz;
  return (dtype != DType::e4m3 && dtype != DType::e5m2) || isa().ptx_fp8 || isa().amd_ocp;
}

// A lane's share of one token or channel.
template <DType T, int Quarters>
struct Fragment {
  Words<4> quarter[Quarters];

  template <int N>
  NC_DEVICE Words<N> part(int index) const {
    Words<N> words;
    NC_UNROLL
    for (int i = 0; i < N; ++i) words.word[i] = quarter[(index * N + i) / 4].word[(index * N + i) % 4];
    return words;
  }
};

// A lane's sums: int32 for int8 operands, and otherwise fp32.
template <int Tokens>
struct Sums {
  Words<Tokens> channel[2];
};

template <MatrixUnit Unit>
struct Atom;

#ifdef NC_HAS_PTX
// The channels are the instruction's rows r and r + 8, and the tokens its columns.
template <>
struct Atom<MatrixUnit::mma_sync> {
  static constexpr uint32_t kLanes = 32;
  static constexpr uint32_t kLines = 8;
  static constexpr int kQuarters = 1;
  static constexpr int kSums = 2;

  static NC_DEVICE uint32_t line() { return lane_index() / 4; }
  static NC_DEVICE uint32_t quarter(int /*index*/) { return lane_index() % 4; }
  static NC_DEVICE uint32_t token(int index) { return lane_index() % 4 * 2 + index; }
  static NC_DEVICE Words<4> load_matrices(const void* row) { return ptx::ldmatrix(row); }

  template <DType T>
  static NC_DEVICE void multiply(Sums<2>& sums, const Fragment<T, 1> (&w)[2], const Fragment<T, 1>& tokens) {
    const uint32_t* even = w[0].quarter[0].word;
    const uint32_t* odd = w[1].quarter[0].word;
    Words<4> c{
        {sums.channel[0].word[0], sums.channel[0].word[1], sums.channel[1].word[0], sums.channel[1].word[1]}};
    NC_UNROLL
    for (int i = 0; i < 4; i += 2)
      c = ptx::mma(T, {{even[i], odd[i], even[i + 1], odd[i + 1]}}, tokens.template part<2>(i / 2), c);
    sums = {{{{c.word[0], c.word[1]}}, {{c.word[2], c.word[3]}}}};
  }
};
#endif

#ifdef NC_HAS_AMDGCN
// On AMD the tokens are the instruction's rows. The even channels are one instruction's columns, and the odd
// ones another's.
template <>
struct Atom<MatrixUnit::mfma> {
  static constexpr uint32_t kLanes = 64;
  static constexpr uint32_t kLines = 16;
  static constexpr int kQuarters = 1;
  static constexpr int kSums = 4;

  static NC_DEVICE uint32_t line() { return lane_index() % 16; }
  static NC_DEVICE uint32_t quarter(int /*index*/) { return lane_index() / 16; }
  static NC_DEVICE uint32_t token(int index) { return lane_index() / 16 * 4 + index; }

  template <DType T>
  static NC_DEVICE void multiply(Sums<4>& sums, const Fragment<T, 1> (&w)[2], const Fragment<T, 1>& tokens) {
    NC_UNROLL
    for (int i = 0; i < 4; ++i) {
      sums.channel[i % 2] = amdgcn::mfma(T, tokens.template part<2>(i / 2), w[i % 2].template part<2>(i / 2),
                                         sums.channel[i % 2]);
    }
  }
};

template <int Quarters>
struct WmmaAtom {
  static constexpr uint32_t kLanes = 32;
  static constexpr uint32_t kLines = 16;
  static constexpr int kQuarters = Quarters;
  static constexpr int kSums = 8;

  static NC_DEVICE uint32_t line() { return lane_index() % 16; }

  template <DType T>
  static NC_DEVICE void multiply(Sums<8>& sums, const Fragment<T, Quarters> (&w)[2],
                                 const Fragment<T, Quarters>& tokens) {
    constexpr int kWords = Quarters * size_of(T);
    NC_UNROLL
    for (int i = 0; i < 8 * Quarters / kWords; ++i) {
      sums.channel[i % 2] = amdgcn::wmma<T>(tokens.template part<kWords>(i / 2),
                                            w[i % 2].template part<kWords>(i / 2), sums.channel[i % 2]);
    }
  }
};

// The two halves of the wave must give the same operands.
template <>
struct Atom<MatrixUnit::wmma11> : WmmaAtom<4> {
  static NC_DEVICE uint32_t quarter(int index) { return index; }
  static NC_DEVICE uint32_t token(int index) { return 2 * index + lane_index() / 16; }
};

template <>
struct Atom<MatrixUnit::wmma12> : WmmaAtom<2> {
  static NC_DEVICE uint32_t quarter(int index) { return lane_index() / 16 * 2 + index; }
  static NC_DEVICE uint32_t token(int index) { return lane_index() / 16 * 8 + index; }
};
#endif

}  // namespace narrowcast::device
