// Models of the vendors' instructions, under the names that the real back ends give them.
// Using one that the simulated target lacks is a fault.
#pragma once

#include <cstdint>
#include <span>

#include "narrowcast/device/isa.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast::device {
namespace ptx {

uint16_t cvt_e4m3x2_f32(float high, float low);
uint16_t cvt_e5m2x2_f32(float high, float low);
uint32_t cvt_f16x2_e4m3x2(uint16_t pair);
uint32_t cvt_e2m1x2_f32(float high, float low);
uint32_t cvt_f16x2_e2m1x2(uint32_t pair);
uint32_t cvt_pack_s8_f32(float high, float low, uint32_t upper);
Words<4> mma(DType dtype, const Words<4>& a, const Words<2>& b, Words<4> c);
Words<4> ldmatrix(const void* row);
inline uint32_t join(uint16_t high, uint16_t low) { return uint32_t{high} << 16 | low; }

}  // namespace ptx

namespace amdgcn {

template <int Part>
uint32_t cvt_pk_fp8_f32(float low, float high, uint32_t word);
template <int Part>
uint32_t cvt_pk_bf8_f32(float low, float high, uint32_t word);
template <int Part>
FloatPair cvt_pk_f32_fp8(uint32_t word);
template <int Part>
uint32_t cvt_pk_fp4_f32(float low, float high, uint32_t word);
template <int Part>
FloatPair cvt_pk_f32_fp4(uint32_t word);
Words<4> mfma(DType dtype, const Words<2>& a, const Words<2>& b, Words<4> c);
void wmma(DType dtype, std::span<const uint32_t> a, std::span<const uint32_t> b, Words<8>& c);

template <DType T, int N>
Words<8> wmma(const Words<N>& a, const Words<N>& b, Words<8> c) {
  wmma(T, a.word, b.word, c);
  return c;
}

}  // namespace amdgcn
}  // namespace narrowcast::device
