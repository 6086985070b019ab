// The scales and offsets of a thread's two rows of a prepacked weight, as 16-bit values, and the weights that
// they make of its codes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/halves.hpp"
#include "narrowcast/formats/panels.hpp"
#include "narrowcast/kernels/matmul/weights/decoders.hpp"

namespace narrowcast::kernels {

// What a main loop applies to the decoded codes. Each mode has a loop of its own, since decoding sets the
// pace.
enum class ScaleMode : uint8_t {
  none,    // the scale, if there is one, multiplies the accumulator instead
  common,  // for FP4, the scales of mxfp4 or nvfp4; else at most one 16- or 32-bit scale and one offset
  any,
  // As `common`, with no offset. It has no branch, which a lone wave would have to sit out.
  symmetric,
};

// Reads two 16- or 32-bit scales from shared memory with no branch. Without a type they are ones.
NC_DEVICE device::FloatPair load_scale_pair(DType dtype, const std::byte* address) {
  const bool fp32 = dtype == DType::fp32;
  const auto word = device::load_shared<uint32_t>(address);
  device::FloatPair pair{
      formats::float_of(fp32 ? word : word << 16),
      formats::float_of(fp32 ? device::load_shared<uint32_t>(address + 4) : word & 0xFFFF0000)};
  if (dtype == DType::fp16) pair = device::widen_fp16(word);
  if (dtype == DType::none) pair = {1, 1};
  return pair;
}

// The thread decodes `Columns` of K at a time. Their scales lie in shared memory as in a panel of `Rows`, and
// their offsets `OffsetsAt` bytes later. `FewTokens` says that the accumulator has fewer values than those
// weights.
template <Decoding D, DType T, uint32_t Columns, uint32_t OffsetsAt, bool FewTokens,
          uint32_t Rows = formats::kPanelRows>
class GroupScales {
  using Halves = device::Halves<T>;
  using Decode = Decoder<D, T>;
  static constexpr DecodingFacts kFacts = facts_of(D);
  static constexpr uint32_t kSmallestGroup = kFacts.smallest_group == 0 ? Columns : kFacts.smallest_group;
  static constexpr int kGroups = Columns / kSmallestGroup;
  static constexpr bool kFp4 = kFacts.format == Format::e2m1;
  static constexpr float kUp = formats::float_of((127 + Decode::kScaleUp) << 23);

 public:
  // Whether the main loop must multiply its accumulator by `of_accumulator`, in ScaleMode::none.
  static constexpr bool kScalesAccumulator = FewTokens && kFacts.smallest_group > 0;

  // The thread's first column counts from the stage's first, and its first row from the panel's.
  NC_DEVICE GroupScales(const problem::Operand& w, uint32_t first_column, uint32_t first_row)
      : scale_dtype_(w.blockwise() ? w.scale.dtype : DType::none),
        offset_dtype_(w.offset ? w.offset.dtype : DType::none),
        has_offsets_(w.offset),
        ready_made_(scale_dtype_ == T && !w.offset),
        log2_group_(w.log2_block_columns),
        first_column_(first_column),
        row_(first_row) {
    NC_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      scale_[i] = Halves::power_of_two(Decode::kScaleUp);
      if constexpr (kFacts.offsets) whole_[i] = Decode::prepare({});
    }
  }

  // Whether a mode can serve this weight. `any` always can.
  NC_DEVICE bool suits(ScaleMode mode) const {
    if (kFacts.smallest_group == 0) return mode == ScaleMode::none;
    if (D == Decoding::nvfp4) return mode == ScaleMode::common;
    if (D == Decoding::int4_by_16) return false;
    if (mode == ScaleMode::symmetric && has_offsets_) return false;
    const bool one_float = Columns >> log2_group_ <= 1 && scale_dtype_ != DType::e8m0;
    if (mode == ScaleMode::none)
      return !kFp4 && offset_dtype_ == DType::none &&
             (kScalesAccumulator ? one_float : scale_dtype_ == DType::none);
    return kFp4 ? scale_dtype_ == DType::e8m0 && 1U << log2_group_ == kSmallestGroup : one_float;
  }

  // Where the thread's first scale and first offset lie, in bytes from the first of the panel's scales.
  NC_DEVICE uint32_t first_scale() const { return place_of(first_column_ >> log2_group_, scale_dtype_); }
  NC_DEVICE uint32_t first_offset() const {
    return OffsetsAt + place_of(first_column_ >> log2_group_, offset_dtype_);
  }

  // The addresses are those two places. For `any`, `scale` is the first of the panel's scales.
  template <ScaleMode M>
  NC_DEVICE void load(const std::byte* scale, const std::byte* offset) {
    if constexpr (M == ScaleMode::any) {
      load_scales(scale);
      if constexpr (kFacts.offsets) load_offsets<false>(scale + OffsetsAt);
    } else if constexpr (kFp4) {
      constexpr DType kType = D == Decoding::nvfp4 ? DType::e4m3 : DType::e8m0;
      NC_UNROLL
      for (int i = 0; i < kGroups; ++i) scale_[i] = scales<kType>(scale + i * Rows);
    } else if constexpr (M == ScaleMode::symmetric) {
      const auto [low, high] = float_scales(scale);
      scale_[0] = Halves::of(low, high);
    } else if constexpr (M == ScaleMode::common) {
      if (ready_made_) {
        scale_[0] = {device::load_shared<uint32_t>(scale)};
        if constexpr (Decode::kScaleUp != 0) scale_[0] = scale_[0] * Halves::power_of_two(Decode::kScaleUp);
        return;
      }
      const auto [low, high] = float_scales(scale);
      scale_[0] = Halves::of(low, high);
      if constexpr (kFacts.offsets) load_offsets<true>(offset);
    } else if constexpr (kScalesAccumulator) {
      of_accumulator_ = float_scales(scale);
    }
  }

  NC_DEVICE float of_accumulator(int row) const {
    return row == 0 ? of_accumulator_.low : of_accumulator_.high;
  }

  // The thread's two weights in one of its rows, and in the run of eight that starts at this one of its
  // columns. `words` are those of that run's unit, or of its half if the codes are bytes.
  template <ScaleMode M>
  NC_DEVICE uint32_t weights(const device::Words<4>& words, int row, int column,
                             const uint32_t* table) const {
    const int group = M != ScaleMode::any && !kFp4 ? 0 : column / kSmallestGroup;
    const auto place =
        formats::UnitOrder{kFacts.format}.place_in_thread(row, column % formats::kUnitColumns / 8);
    const uint32_t word = words.word[place.word % 4];
    const auto index = static_cast<int>(place.pair);
    if constexpr (kFacts.smallest_group == 0) {
      return Decode::pair(word, index, table).bits;
    } else if constexpr (M == ScaleMode::none) {
      const Halves codes = Decode::pair(word, index);
      return kScalesAccumulator || Decode::kScaleUp == 0
                 ? codes.bits
                 : (codes * Halves::power_of_two(Decode::kScaleUp)).bits;
    } else if constexpr (kFacts.offsets) {
      return Decode::pair(word, index, whole_[group].twice(row))
          .fma(scale_[group].twice(row), fraction_[group].twice(row))
          .bits;
    } else {
      return (Decode::pair(word, index) * scale_[group].twice(row)).bits;
    }
  }

 private:
  NC_DEVICE device::FloatPair float_scales(const std::byte* address) const {
    const device::FloatPair pair = load_scale_pair(scale_dtype_, address);
    return {pair.low * kUp, pair.high * kUp};
  }

  NC_DEVICE uint32_t place_of(uint32_t group, DType dtype) const {
    return (group * Rows + row_) * size_of(dtype);
  }

  template <DType S>
  static NC_DEVICE device::FloatPair floats(const std::byte* address) {
    if constexpr (size_of(S) == 4) {
      const auto pair = device::load_shared<device::Words<2>>(address);
      return {formats::to_float(S, pair.word[0]), formats::to_float(S, pair.word[1])};
    } else if constexpr (size_of(S) == 2) {
      return device::widen_pair(S, device::load_shared<uint32_t>(address));
    } else {
      const uint32_t pair = device::load_shared<uint16_t>(address);
      return {formats::to_float(S, pair & 0xFF), formats::to_float(S, pair >> 8)};
    }
  }

  template <DType S>
  static NC_DEVICE Halves scales(const std::byte* address) {
    if constexpr (S == DType::e8m0 && T == DType::bf16) {
      // The bytes are bf16's exponents, but 0 means a subnormal, and 255 means NaN and not infinity.
      const uint32_t pair = device::load_shared<uint16_t>(address);
      const Halves values{device::max_uint16_pairs(device::select_bytes(pair, 0x4140) << 7, 0x400040)};
      return values.fma({}, values);
    } else if constexpr (S == DType::e4m3) {
      return Halves::of_e4m3(device::load_shared<uint16_t>(address), 0).times_power_of_two(Decode::kScaleUp);
    } else {
      const auto [low, high] = floats<S>(address);
      return Halves::of(low * kUp, high * kUp);
    }
  }

  // Calls load(i, the stage's group) for each of the smallest groups, or just once where that is enough.
  template <bool Common, class Load, class Copy>
  NC_DEVICE void for_each_group(Load load, Copy copy) {
    load(0, first_column_ >> log2_group_);
    if (Common) return;
    if (Columns >> log2_group_ > 1) {
      NC_UNROLL
      for (int i = 1; i < kGroups; ++i) load(i, (first_column_ + i * kSmallestGroup) >> log2_group_);
    } else {
      NC_UNROLL
      for (int i = 1; i < kGroups; ++i) copy(i);
    }
  }

  template <DType S>
  NC_DEVICE void load_scales_of(const std::byte* first) {
    for_each_group<false>([&](int i, uint32_t group) { scale_[i] = scales<S>(first + place_of(group, S)); },
                          [&](int i) { scale_[i] = scale_[0]; });
  }

  NC_DEVICE void load_scales(const std::byte* first) {
    if (scale_dtype_ == DType::none) return;
    if (scale_dtype_ == DType::fp32) return load_scales_of<DType::fp32>(first);
    if (scale_dtype_ == DType::e8m0) return load_scales_of<DType::e8m0>(first);
    if (scale_dtype_ == DType::bf16) return load_scales_of<DType::bf16>(first);
    load_scales_of<DType::fp16>(first);
  }

  // Adding an offset's whole part to a code is exact, so an offset that nearly cancels the code loses
  // nothing.
  template <bool Common, DType S>
  NC_DEVICE void load_offsets_of(const std::byte* first) {
    constexpr float kLimit = D == Decoding::int4 ? 120 : 128;
    constexpr float kDown = (S == DType::int32 ? -1 : 1) / kUp;
    const auto whole_of = [](float offset) { return rintf(fminf(fmaxf(offset, -kLimit), kLimit)); };
    for_each_group<Common>(
        [&](int i, uint32_t group) {
          const auto [low, high] = floats<S>(Common ? first : first + place_of(group, S));
          whole_[i] = Decode::prepare(Halves::of(whole_of(low) * kDown, whole_of(high) * kDown));
          fraction_[i] =
              Halves::of((low - whole_of(low)) * kDown, (high - whole_of(high)) * kDown) * scale_[i];
        },
        [&](int i) {
          whole_[i] = whole_[0];
          fraction_[i] = fraction_[0];
        });
  }

  template <bool Common>
  NC_DEVICE void load_offsets(const std::byte* first) {
    if (!has_offsets_) return;
    if (offset_dtype_ == DType::int32) return load_offsets_of<Common, DType::int32>(first);
    if (offset_dtype_ == DType::fp16) return load_offsets_of<Common, DType::fp16>(first);
    if (offset_dtype_ == DType::bf16) return load_offsets_of<Common, DType::bf16>(first);
    load_offsets_of<Common, DType::fp32>(first);
  }

  DType scale_dtype_;  // none, if the epilogue applies the scales
  DType offset_dtype_;
  bool has_offsets_;  // a test of the type would come last in the compiler's switch
  bool ready_made_;   // the scales have the weights' type, and no offsets, as in most checkpoints
  uint32_t log2_group_;
  uint32_t first_column_;
  uint32_t row_;
  device::FloatPair of_accumulator_{kUp, kUp};
  Halves scale_[kGroups];
  Halves whole_[kGroups]{};     // the offset's whole part
  Halves fraction_[kGroups]{};  // the rest of it, times the scale
};

}  // namespace narrowcast::kernels
