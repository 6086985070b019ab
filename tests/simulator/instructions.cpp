// These search a list of each format's values, so that they share no arithmetic with formats/.
#include "tests/simulator/instructions.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "narrowcast/formats/scalar.hpp"
#include "tests/simulator/machine.hpp"

namespace narrowcast::device {
namespace {

class Model {
 public:
  // `overflow` is the magnitude's code past the largest value: infinity's, or NaN's.
  Model(int exponent_bits, int mantissa_bits, int bias, uint32_t largest, uint32_t overflow)
      : sign_(1U << (exponent_bits + mantissa_bits)), largest_(largest), overflow_(overflow) {
    // One more than the format has: rounding to that is what overflow means.
    for (uint32_t code = 0; code <= largest + 1; ++code) {
      const int exponent = static_cast<int>(code >> mantissa_bits);
      const uint32_t mantissa = code % (1U << mantissa_bits) + (exponent > 0 ? 1U << mantissa_bits : 0);
      values_.push_back(std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits));
    }
  }

  uint32_t encode(float value, bool saturate) const {
    if (std::isnan(value)) simulator::fault("NaN reached a conversion instruction");
    const double magnitude = std::fabs(value);
    auto code = static_cast<uint32_t>(std::ranges::lower_bound(values_, magnitude) - values_.begin());
    if (code > 0 && code < values_.size()) {
      const double middle = (values_[code - 1] + values_[code]) / 2;
      if (magnitude < middle || (magnitude == middle && code % 2 == 1)) --code;
    }
    if (code > largest_) code = saturate ? largest_ : overflow_;
    return std::signbit(value) && (code != 0 || !unsigned_zero()) ? code | sign_ : code;
  }

  float decode(uint32_t code) const {
    const uint32_t magnitude = code % sign_;
    const bool negative = (code & sign_) != 0;
    if (magnitude > largest_ || (unsigned_zero() && negative && magnitude == 0)) return NAN;
    return static_cast<float>(negative ? -values_[magnitude] : values_[magnitude]);
  }

 private:
  bool unsigned_zero() const { return overflow_ == sign_; }

  std::vector<double> values_;
  uint32_t sign_;
  uint32_t largest_;
  uint32_t overflow_;
};

const Model kE4m3(4, 3, 7, 0x7E, 0x7F);
const Model kE5m2(5, 2, 15, 0x7B, 0x7C);
const Model kE4m3Fnuz(4, 3, 8, 0x7F, 0x80);
const Model kE5m2Fnuz(5, 2, 16, 0x7F, 0x80);
const Model kE2m1(2, 1, 1, 0x7, 0x7);

const Isa& isa() { return simulator::position.isa; }

const Model& offered(bool present, const Model* model) {
  if (!present) simulator::fault("the target lacks this conversion instruction");
  return *model;
}

const Model& amd_fp8() { return isa().amd_fnuz ? kE4m3Fnuz : offered(isa().amd_ocp, &kE4m3); }
const Model& amd_bf8() { return isa().amd_fnuz ? kE5m2Fnuz : offered(isa().amd_ocp, &kE5m2); }

uint32_t encode_pair(const Model& model, int bits, float low, float high, bool saturate) {
  return model.encode(low, saturate) | model.encode(high, saturate) << bits;
}

FloatPair decode_pair(const Model& model, int bits, uint32_t pair) {
  const uint32_t mask = (1U << bits) - 1;
  return {model.decode(pair & mask), model.decode((pair >> bits) & mask)};
}

uint32_t as_fp16(FloatPair pair) {
  return formats::from_float(DType::fp16, pair.low) | formats::from_float(DType::fp16, pair.high) << 16;
}

uint32_t replace_part(uint32_t word, int part, int bits, uint32_t value) {
  return (word & ~(((1U << bits) - 1) << (part * bits))) | value << (part * bits);
}

}  // namespace

// PTX's .satfinite forms saturate.
namespace ptx {

uint16_t cvt_e4m3x2_f32(float high, float low) {
  return encode_pair(offered(isa().ptx_fp8, &kE4m3), 8, low, high, true);
}
uint16_t cvt_e5m2x2_f32(float high, float low) {
  return encode_pair(offered(isa().ptx_fp8, &kE5m2), 8, low, high, true);
}
uint32_t cvt_e2m1x2_f32(float high, float low) {
  return encode_pair(offered(isa().ptx_fp4, &kE2m1), 4, low, high, true);
}
uint32_t cvt_f16x2_e4m3x2(uint16_t pair) {
  return as_fp16(decode_pair(offered(isa().ptx_fp8, &kE4m3), 8, pair));
}
uint32_t cvt_f16x2_e2m1x2(uint32_t pair) {
  return as_fp16(decode_pair(offered(isa().ptx_fp4, &kE2m1), 4, pair));
}

uint32_t cvt_pack_s8_f32(float high, float low, uint32_t upper) {
  const auto byte = [](float value) {
    return std::isnan(value)
               ? 0U
               : static_cast<uint8_t>(static_cast<int>(std::clamp(std::rint(value), -128.0F, 127.0F)));
  };
  return upper << 16 | byte(high) << 8 | byte(low);
}

}  // namespace ptx

// AMD's FP8 conversions do not: with MODE.FP16_OVFL clear, as kernels start, overflow gives NaN or infinity.
namespace amdgcn {

template <int Part>
uint32_t cvt_pk_fp8_f32(float low, float high, uint32_t word) {
  return replace_part(word, Part, 16, encode_pair(amd_fp8(), 8, low, high, false));
}

template <int Part>
uint32_t cvt_pk_bf8_f32(float low, float high, uint32_t word) {
  return replace_part(word, Part, 16, encode_pair(amd_bf8(), 8, low, high, false));
}

template <int Part>
FloatPair cvt_pk_f32_fp8(uint32_t word) {
  return decode_pair(amd_fp8(), 8, word >> (16 * Part));
}

template <int Part>
uint32_t cvt_pk_fp4_f32(float low, float high, uint32_t word) {
  return replace_part(word, Part, 8, encode_pair(offered(isa().amd_fp4, &kE2m1), 4, low, high, true));
}

template <int Part>
FloatPair cvt_pk_f32_fp4(uint32_t word) {
  return decode_pair(offered(isa().amd_fp4, &kE2m1), 4, word >> (8 * Part));
}

template uint32_t cvt_pk_fp8_f32<0>(float, float, uint32_t);
template uint32_t cvt_pk_fp8_f32<1>(float, float, uint32_t);
template uint32_t cvt_pk_bf8_f32<0>(float, float, uint32_t);
template uint32_t cvt_pk_bf8_f32<1>(float, float, uint32_t);
template FloatPair cvt_pk_f32_fp8<0>(uint32_t);
template uint32_t cvt_pk_fp4_f32<0>(float, float, uint32_t);
template uint32_t cvt_pk_fp4_f32<1>(float, float, uint32_t);
template uint32_t cvt_pk_fp4_f32<2>(float, float, uint32_t);
template uint32_t cvt_pk_fp4_f32<3>(float, float, uint32_t);
template FloatPair cvt_pk_f32_fp4<0>(uint32_t);

}  // namespace amdgcn
}  // namespace narrowcast::device
