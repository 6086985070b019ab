// The encode and store stages: values over their scale, as codes in memory.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/encode.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/kernels/quantize/pack.hpp"
#include "narrowcast/kernels/quantize/position.hpp"
#include "narrowcast/kernels/quantize/scale.hpp"

namespace narrowcast::kernels {

template <class R>
class Encoder {
 public:
  // No value that this will be given is larger than `extent`.
  NC_DEVICE Encoder(const QuantizeArgs& args, const BlockScale& scale, Extent extent)
      : rule_(args.rule),
        columns_(args.x.columns),
        scale_(scale),
        exact_reciprocal_(args.out_scale.dtype == DType::e8m0) {
    const float amax = formats::float_of(extent.amax_bits());
    // A NaN anywhere fails one of these comparisons.
    if (exact_reciprocal_) {
      reciprocal_ = formats::power_of_two(127 - static_cast<int>(scale.bits));
      ordinary_ = scale.bits != 0xFF && amax >= 0;
    } else {
      // From 2^-72 up, a remainder can underflow only where every format's code is zero.
      reciprocal_ = device::reciprocal(scale.divisor);
      device::compute_now(reciprocal_);
      const float limit = rule_.saturate ? 0x1p100F : formats::highest_value(rule_.format);
      ordinary_ = scale.divisor >= (amax == 0 ? 0x1p-126F : 0x1p-72F) && scale.divisor <= 0x1p100F &&
                  amax <= fminf(limit * scale.divisor, formats::largest_finite(DType::fp32));
    }
  }

  // One branch for all packs, and masks on the stores alone: each taken branch shows in a small call's time.
  // Neighbouring lanes hold neighbouring packs of a row, or of each `Span` columns if that is not 0.
  template <int N, uint32_t Span = 0>
  NC_DEVICE void store(const PackOf<R>* packs, const Slot* slots) const {
    if (rule_.amax_only) return;
    if constexpr (R::kInput == Input::ragged) {
      store_ragged<N, Span>(packs, slots);
    } else if (ordinary_) [[likely]] {
      store_with<N>(packs, slots, [this](const Chunk& chunk) { return encode_ordinary(chunk); });
    } else {
      store_with<N>(packs, slots,
                    [this](const Chunk& chunk) { return scale_.blank ? 0 : encode_any(chunk); });
    }
  }

  NC_DEVICE uint64_t encode(const Chunk& chunk) const {
    if (ordinary_) [[likely]]
      return encode_ordinary(chunk);
    return scale_.blank ? 0 : encode_any(chunk);
  }

 private:
  static constexpr int kChunks = R::kWidth / kChunk;

  template <int N, class Encode>
  NC_DEVICE void store_with(const PackOf<R>* packs, const Slot* slots, Encode encode) const {
    NC_UNROLL
    for (int pack = 0; pack < N; ++pack) {
      uint64_t codes[kChunks];
      NC_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        codes[i] = encode(packs[pack].chunk(i));
        device::compute_now(codes[i]);
      }
      if (slots[pack].count != 0) store_codes(codes, slots[pack].codes, slots[pack].count);
    }
  }

  // Every lane of the wave must call.
  template <int N, uint32_t Span>
  NC_DEVICE void store_ragged(const PackOf<R>* packs, const Slot* slots) const {
    NC_UNROLL
    for (int i = 0; i < N; ++i) {
      const uint32_t first = slots[i].column & -Span;
      store_run_of_codes(slots[i].codes, encode(packs[i].chunk(0)), slots[i].count, slots[i].column - first,
                         Span == 0 ? columns_ : formats::smaller(Span, columns_ - first));
    }
  }

  NC_DEVICE Chunk rounded_for_integers(Chunk quotients) const {
    if (rule_.toward_zero) {
      NC_UNROLL
      for (float& value : quotients.value) value = truncf(value);
    } else if (rule_.zero_point) {
      NC_UNROLL
      for (float& value : quotients.value) value = rintf(value) + static_cast<float>(scale_.zero_point);
    }
    return quotients;
  }

  NC_DEVICE uint64_t encode_ordinary(Chunk chunk) const {
    NC_UNROLL
    for (float& value : chunk.value) {
      value =
          exact_reciprocal_ ? value * reciprocal_ : divide_by_reciprocal(value, scale_.divisor, reciprocal_);
    }
    return device::encode(rule_.format, rounded_for_integers(chunk).value);
  }

  // Rare, so kept small: the loops are rolled.
  NC_DEVICE uint64_t encode_any(Chunk chunk) const {
    NC_NO_UNROLL
    for (int i = 0; i < kChunk; ++i) chunk.shift_in(device::divide(chunk.value[0], scale_.divisor));
    chunk = rounded_for_integers(chunk);
    uint64_t codes = 0;
    NC_NO_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const uint64_t code = formats::encode(rule_.format, chunk.value[0], rule_.saturate);
      codes |= code << (i * formats::code_bits(rule_.format));
      chunk.shift_in(0);
    }
    return codes;
  }

  NC_DEVICE void store_codes(const uint64_t (&codes)[kChunks], std::byte* address, uint32_t count) const {
    const Format format = rule_.format;
    const uint32_t size = formats::code_bytes(format, R::kWidth);
    if constexpr (R::kGeneral) {
      // An odd row ends in a zero nibble, which is not the code of zero where there is a zero point.
      const uint64_t mask = ~uint64_t{0} >> (64 - count * formats::code_bits(format));
      device::store_bytes(address, size, formats::code_bytes(format, count), codes[0] & mask);
    } else if constexpr (R::kInput == Input::by_fours) {
      store_fours<uint32_t>(address, count, codes[0], codes[0] >> 32);
    } else if constexpr (kChunks == 1) {
      device::store_bits(address, size, codes[0]);
    } else if (formats::is_packed(format)) {
      device::store(address, codes[0] | codes[1] << 32);
    } else {
      const auto word = [&codes](int i) { return static_cast<uint32_t>(codes[i / 2] >> (i % 2 * 32)); };
      device::store(address, device::Words<4>{{word(0), word(1), word(2), word(3)}});
    }
  }

  ScaleRule rule_;
  uint32_t columns_;
  BlockScale scale_;
  bool exact_reciprocal_;
  float reciprocal_;
  bool ordinary_;  // whether the fast division and the conversion instructions give the contract's codes
};

}  // namespace narrowcast::kernels
