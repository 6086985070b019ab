// The scales and shifts of a thread's two rows, over its slice of a stage, as 16-bit values.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/formats/panels.hpp"
#include "narrowcast/kernels/sm90/consumer.hpp"

namespace narrowcast::kernels::sm90 {

// What a main loop applies to the decoded codes. Each has a loop of its own, since decoding sets the pace.
enum class Applying : uint8_t {
  nothing,  // the scale, if there is one, multiplies the sums
  usual,    // for FP4 the scales of mxfp4 or nvfp4, and else at most one wide scale and one shift a slice
  any,
};

template <class C>
class GroupTerms {
  using Halves = C::Halves;
  using Decode = C::Decode;
  static constexpr uint32_t kColumns = C::kSliceUnits * formats::kUnitColumns;
  static constexpr uint32_t kFinest = C::kFacts.group == 0 ? kColumns : C::kFacts.group;
  static constexpr int kGroups = kColumns / kFinest;
  static constexpr bool kFp4 = C::kFacts.format == Format::e2m1;
  static constexpr float kUp = formats::float_of((127 + Decode::kScaleUp) << 23);

 public:
  // With few tokens there are fewer sums than weights to scale.
  static constexpr bool kScalesSums = C::kTokens <= 32 && C::kFacts.group > 0;

  NC_DEVICE GroupTerms(const formats::Operand& w, const Seat<C>& seat)
      : scale_dtype_(w.blockwise() ? w.scale.dtype : DType::none),
        shift_dtype_(w.shift ? w.shift.dtype : DType::none),
        column_shift_(w.column_shift),
        first_column_(seat.slice() * kColumns),
        row_(seat.row(0, 0) % formats::kPanelRows) {
    NC_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      scale_[i] = Halves::power_of_two(Decode::kScaleUp);
      if constexpr (C::kFacts.shifts) whole_[i] = Decode::prepare({});
    }
  }

  // For the first two. In a wide kernel the products set the pace.
  NC_DEVICE bool suits(Applying applying) const {
    if (C::kFacts.group == 0) return applying == Applying::nothing;
    if (C::kDecoding == Decoding::nvfp4) return applying == Applying::usual;
    const bool coarse = kColumns >> column_shift_ <= 1 && scale_dtype_ != DType::e8m0;
    if (applying == Applying::nothing)
      return C::kNarrow && !kFp4 && shift_dtype_ == DType::none &&
             (kScalesSums ? coarse : scale_dtype_ == DType::none);
    return kFp4 ? scale_dtype_ == DType::e8m0 && 1U << column_shift_ == kFinest : coarse;
  }

  // Where in a panel's terms the thread's first scale and first shift lie.
  NC_DEVICE uint32_t scale_offset() const { return offset_of(first_column_ >> column_shift_, scale_dtype_); }
  NC_DEVICE uint32_t shift_offset() const {
    return C::kShiftsAt + offset_of(first_column_ >> column_shift_, shift_dtype_);
  }

  // The addresses are at those offsets, or for `any` at the start of the terms.
  template <Applying A>
  NC_DEVICE void load(const std::byte* scale, const std::byte* shift) {
    if constexpr (A == Applying::any) {
      load_scales(scale);
      if constexpr (C::kFacts.shifts) load_shifts<false>(scale + C::kShiftsAt);
    } else if constexpr (kFp4) {
      constexpr DType kType = C::kDecoding == Decoding::nvfp4 ? DType::e4m3 : DType::e8m0;
      NC_UNROLL
      for (int i = 0; i < kGroups; ++i) scale_[i] = scales<kType>(scale + i * formats::kPanelRows);
    } else if constexpr (A == Applying::usual) {
      const auto [low, high] = wide_scales(scale);
      scale_[0] = Halves::of(low, high);
      if constexpr (C::kFacts.shifts) load_shifts<true>(shift);
    } else if constexpr (kScalesSums) {
      of_sums_ = wide_scales(scale);
    }
  }

  NC_DEVICE float of_sums(int row) const { return row == 0 ? of_sums_.low : of_sums_.high; }

  // Pair `index` of a word, whose codes lie in this column of the slice.
  template <Applying A>
  NC_DEVICE uint32_t weights(uint32_t word, int index, int column, const uint32_t* table) const {
    const int group = A == Applying::usual && !kFp4 ? 0 : column / kFinest;
    const int row = index % 2;
    if constexpr (C::kDecoding == Decoding::hif8) {
      return Decode::pair(word, index, table).bits;
    } else if constexpr (A == Applying::nothing) {
      const Halves codes = Decode::pair(word, index);
      return kScalesSums || Decode::kScaleUp == 0 ? codes.bits
                                                  : (codes * Halves::power_of_two(Decode::kScaleUp)).bits;
    } else if constexpr (C::kFacts.shifts) {
      return Decode::pair(word, index, whole_[group].twice(row))
          .fma(scale_[group].twice(row), rest_[group].twice(row))
          .bits;
    } else {
      return (Decode::pair(word, index) * scale_[group].twice(row)).bits;
    }
  }

 private:
  // With no branch.
  NC_DEVICE device::FloatPair wide_scales(const std::byte* address) const {
    const auto* words = reinterpret_cast<const uint32_t*>(address);
    const bool fp32 = scale_dtype_ == DType::fp32;
    const uint32_t word = words[0];
    device::FloatPair pair{formats::float_of(fp32 ? word : word << 16),
                           formats::float_of(fp32 ? words[1] : word & 0xFFFF0000)};
    if (scale_dtype_ == DType::fp16) pair = device::widen_fp16(word);
    if (scale_dtype_ == DType::none) pair = {1, 1};
    return {pair.low * kUp, pair.high * kUp};
  }

  NC_DEVICE uint32_t offset_of(uint32_t group, DType dtype) const {
    return (group * formats::kPanelRows + row_) * size_of(dtype);
  }

  template <DType S>
  static NC_DEVICE device::FloatPair floats(const std::byte* address) {
    if constexpr (size_of(S) == 4) {
      const auto pair = *reinterpret_cast<const device::Words<2>*>(address);
      return {formats::to_float(S, pair.word[0]), formats::to_float(S, pair.word[1])};
    } else if constexpr (size_of(S) == 2) {
      return device::widen_pair(S, *reinterpret_cast<const uint32_t*>(address));
    } else {
      const uint32_t pair = *reinterpret_cast<const uint16_t*>(address);
      if (S == DType::e4m3) return device::decode_pair<Format::e4m3>(pair);
      return {formats::to_float(S, pair & 0xFF), formats::to_float(S, pair >> 8)};
    }
  }

  template <DType S>
  static NC_DEVICE Halves scales(const std::byte* address) {
    if constexpr (S == DType::e8m0 && C::kValues == DType::bf16) {
      // The bytes are bf16's exponents, but 0 means a subnormal, and 255 means NaN and not infinity.
      const uint32_t pair = *reinterpret_cast<const uint16_t*>(address);
      const Halves values{__vmaxu2(__byte_perm(pair, 0, 0x4140) << 7, 0x400040)};
      return values.fma({}, values);
    } else {
      const auto [low, high] = floats<S>(address);
      return Halves::of(low * kUp, high * kUp);
    }
  }

  // Calls load(i, the stage's group) for each of the finest groups, or just once where that is enough.
  template <bool Usual, class Load, class Copy>
  NC_DEVICE void for_each_group(Load load, Copy copy) {
    load(0, first_column_ >> column_shift_);
    if (Usual) return;
    if (kColumns >> column_shift_ > 1) {
      NC_UNROLL
      for (int i = 1; i < kGroups; ++i) load(i, (first_column_ + i * kFinest) >> column_shift_);
    } else {
      NC_UNROLL
      for (int i = 1; i < kGroups; ++i) copy(i);
    }
  }

  template <DType S>
  NC_DEVICE void load_scales_of(const std::byte* terms) {
    for_each_group<false>([&](int i, uint32_t group) { scale_[i] = scales<S>(terms + offset_of(group, S)); },
                          [&](int i) { scale_[i] = scale_[0]; });
  }

  NC_DEVICE void load_scales(const std::byte* terms) {
    if (scale_dtype_ == DType::none) return;
    if (scale_dtype_ == DType::fp32) return load_scales_of<DType::fp32>(terms);
    if (scale_dtype_ == DType::e8m0) return load_scales_of<DType::e8m0>(terms);
    if (scale_dtype_ == DType::bf16) return load_scales_of<DType::bf16>(terms);
    load_scales_of<DType::fp16>(terms);
  }

  // Adding the whole part to a code is exact, so a shift that nearly cancels the code loses nothing.
  template <bool Usual, DType S>
  NC_DEVICE void load_shifts_of(const std::byte* terms) {
    constexpr float kLimit = C::kDecoding == Decoding::int4 ? 120 : 128;
    constexpr float kDown = (S == DType::int32 ? -1 : 1) / kUp;
    const auto whole_of = [](float shift) { return rintf(fminf(fmaxf(shift, -kLimit), kLimit)); };
    for_each_group<Usual>(
        [&](int i, uint32_t group) {
          const auto [low, high] = floats<S>(Usual ? terms : terms + offset_of(group, S));
          whole_[i] = Decode::prepare(Halves::of(whole_of(low) * kDown, whole_of(high) * kDown));
          rest_[i] = Halves::of((low - whole_of(low)) * kDown, (high - whole_of(high)) * kDown) * scale_[i];
        },
        [&](int i) {
          whole_[i] = whole_[0];
          rest_[i] = rest_[0];
        });
  }

  template <bool Usual>
  NC_DEVICE void load_shifts(const std::byte* terms) {
    if (shift_dtype_ == DType::none) return;
    if (shift_dtype_ == DType::int32) return load_shifts_of<Usual, DType::int32>(terms);
    if (shift_dtype_ == DType::fp16) return load_shifts_of<Usual, DType::fp16>(terms);
    if (shift_dtype_ == DType::bf16) return load_shifts_of<Usual, DType::bf16>(terms);
    load_shifts_of<Usual, DType::fp32>(terms);
  }

  DType scale_dtype_;  // none, if the epilogue applies the scales
  DType shift_dtype_;
  uint32_t column_shift_;
  uint32_t first_column_;
  uint32_t row_;
  device::FloatPair of_sums_{kUp, kUp};
  Halves scale_[kGroups];
  Halves whole_[kGroups]{};
  Halves rest_[kGroups]{};  // of the shift, times the scale
};

}  // namespace narrowcast::kernels::sm90
