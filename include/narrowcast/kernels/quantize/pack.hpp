// The load stage: a run of one row's values in a thread's registers. Outside the bounds they are zero.
// A pack type has `load`, `extent` and `chunk`; the later stages know nothing else about the input.
#pragma once

#include <cstdint>
#include <type_traits>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/kernels/quantize/extent.hpp"
#include "narrowcast/kernels/quantize/position.hpp"
#include "narrowcast/kernels/quantize/unaligned.hpp"
#include "narrowcast/problem/operands.hpp"

namespace narrowcast::kernels {

// Values are divided and encoded eight at a time.
inline constexpr int kChunk = 8;

struct Chunk {
  float value[kChunk];

  // For rolled loops, where indexing would put the chunk in memory. The first value drops out.
  NC_DEVICE void shift_in(float last) {
    NC_UNROLL
    for (int i = 0; i + 1 < kChunk; ++i) value[i] = value[i + 1];
    value[kChunk - 1] = last;
  }
};

// Aligned 16-bit values, kept as they came: half the registers, and two maxima an instruction.
template <DType T, int Width>
struct HalfPack {
  device::Words<Width / 2> words;

  NC_DEVICE static HalfPack load_at(const std::byte* address, uint32_t count) {
    HalfPack pack{};
    if (count != 0) pack.words = device::load<device::Words<Width / 2>>(address);
    return pack;
  }

  NC_DEVICE static HalfPack load(const problem::Source& /*x*/, const Slot& slot) {
    return load_at(slot.values, slot.count);
  }

  NC_DEVICE Extent extent(bool two_sided) const {
    if (!two_sided) return {amax_bits()};
    HalfPack positive;
    HalfPack negative;
    NC_UNROLL
    for (int i = 0; i < Width / 2; ++i) {
      const uint32_t signs = (words.word[i] >> 15 & 0x10001) * 0xFFFF;
      positive.words.word[i] = words.word[i] & ~signs;
      negative.words.word[i] = words.word[i] & signs;
    }
    return {positive.amax_bits(), negative.amax_bits()};
  }

  NC_DEVICE uint32_t amax_bits() const {
    uint32_t pair = 0;
    NC_UNROLL
    for (int i = 0; i < Width / 2; i += 2) {
      const uint32_t next = device::max_magnitudes<T>(words.word[i], words.word[i + 1]);
      pair = i == 0 ? next : device::max_magnitudes<T>(pair, next);
    }
    pair = device::max_magnitudes<T>(pair, pair << 16 | pair >> 16);
    return formats::bits_of(device::widen_pair(T, pair & 0x7FFF7FFFU).high);
  }

  NC_DEVICE Chunk chunk(int index) const {
    Chunk result;
    NC_UNROLL
    for (int i = 0; i < kChunk; i += 2) {
      const device::FloatPair pair = device::widen_pair(T, words.word[(index * kChunk + i) / 2]);
      result.value[i] = pair.low;
      result.value[i + 1] = pair.high;
    }
    return result;
  }
};

// The same from rows that are not whole packs.
template <DType T, Input I>
struct RaggedPack : HalfPack<T, kChunk> {
  NC_DEVICE static RaggedPack load_at(const std::byte* address, uint32_t count) {
    return {{I == Input::by_fours ? load_fours(address, count) : load_halves(address, count)}};
  }

  NC_DEVICE static RaggedPack load(const problem::Source& /*x*/, const Slot& slot) {
    return load_at(slot.values, slot.count);
  }
};

NC_DEVICE Chunk widened(const device::Words<kChunk / 2>& words, DType dtype) {
  if (dtype == DType::fp16) return HalfPack<DType::fp16, kChunk>{words}.chunk(0);
  return HalfPack<DType::bf16, kChunk>{words}.chunk(0);
}

// Eight, or none.
NC_DEVICE Chunk load_aligned_floats(const std::byte* address, uint32_t count) {
  device::Words<kChunk> words{};
  if (count != 0) words = device::load<device::Words<kChunk>>(address);
  Chunk chunk;
  NC_UNROLL
  for (int i = 0; i < kChunk; ++i) chunk.value[i] = formats::float_of(words.word[i]);
  return chunk;
}

// The first `count` of eight fp32, fp16 or bf16 values, at any element's address.
NC_DEVICE Chunk load_chunk(const std::byte* address, DType dtype, uint32_t count) {
  if (dtype != DType::fp32) return widened(load_halves(address, count), dtype);
  if (count == kChunk && device::is_aligned(address, 16)) return load_aligned_floats(address, count);
  Chunk chunk{};
  NC_UNROLL
  for (uint32_t i = 0; i < kChunk; ++i) {
    if (i < count) chunk.value[i] = device::load<float>(address + size_t{4} * i);
  }
  return chunk;
}

NC_DEVICE Chunk load_fp8_chunk(const problem::Source& x, const std::byte* address, uint32_t count) {
  const uint64_t codes = device::load_bytes(address, kChunk, count);
  Chunk chunk;
  if (x.dtype == DType::e4m3) {
    device::decode<Format::e4m3>(codes, chunk.value);
  } else if (x.dtype == DType::e4m3fnuz) {
    device::decode<Format::e4m3fnuz>(codes, chunk.value);
  } else {
    device::decode<Format::e5m2>(codes, chunk.value);
  }
  const float scale = device::load_float(x.scale, 0);
  const float global_scale = device::load_global_scale(x.global_scale);
  NC_UNROLL
  for (uint32_t i = 0; i < kChunk; ++i) {
    chunk.value[i] = i < count ? formats::dequantized(chunk.value[i], scale, global_scale, DType::fp32) : 0;
  }
  return chunk;
}

// Rare, so the loop is rolled.
NC_DEVICE Chunk load_transposed_chunk(const problem::Source& x, const Slot& slot) {
  Chunk chunk{};
  NC_NO_UNROLL
  for (uint32_t i = 0; i < kChunk; ++i) {
    const uint64_t bits =
        i < slot.count ? device::load_bits(slot.values + i * x.values.row_bytes, size_of(x.dtype)) : 0;
    chunk.shift_in(device::to_float(x.dtype, static_cast<uint32_t>(bits)));
  }
  return chunk;
}

NC_DEVICE Chunk times_channel_scale(Chunk chunk, const problem::Source& x, const Slot& slot) {
  const Chunk factors = load_chunk(x.channel_scale.at(slot.column), x.channel_scale.dtype, slot.count);
  NC_UNROLL
  for (int i = 0; i < kChunk; ++i) chunk.value[i] *= factors.value[i];
  return chunk;
}

// Any input type, alignment and row end, times the channel scale.
struct GeneralPack {
  Chunk values;

  NC_DEVICE static GeneralPack load(const problem::Source& x, const Slot& slot) {
    if (slot.count == 0) return {};
    Chunk chunk;
    if (x.scale) {
      chunk = load_fp8_chunk(x, slot.values, slot.count);
    } else {
      chunk = x.transposed ? load_transposed_chunk(x, slot) : load_chunk(slot.values, x.dtype, slot.count);
    }
    return {x.channel_scale ? times_channel_scale(chunk, x, slot) : chunk};
  }

  NC_DEVICE Extent extent(bool two_sided) const {
    // As signed integers the positive values' bits are the largest, and as unsigned ones the negative
    // values'.
    int32_t highest = 0;
    uint32_t lowest = formats::bits_of(-0.0F);
    NC_UNROLL
    for (const float value : values.value) {
      highest = formats::larger(highest, static_cast<int32_t>(formats::bits_of(value)));
      lowest = formats::larger(lowest, formats::bits_of(value));
    }
    const Extent both{static_cast<uint32_t>(highest), formats::magnitude_bits(formats::float_of(lowest))};
    return two_sided ? both : Extent{both.amax_bits()};
  }

  NC_DEVICE Chunk chunk(int /*index*/) const { return values; }
};

// Aligned fp32 values.
struct FloatPack : GeneralPack {
  NC_DEVICE static FloatPack load_at(const std::byte* address, uint32_t count) {
    return {{load_aligned_floats(address, count)}};
  }

  NC_DEVICE static FloatPack load(const problem::Source& /*x*/, const Slot& slot) {
    return load_at(slot.values, slot.count);
  }
};

template <class R>
using TunedPack = std::conditional_t<
    R::kDType == DType::fp32, FloatPack,
    std::conditional_t<R::kRagged, RaggedPack<R::kDType, R::kInput>, HalfPack<R::kDType, R::kWidth>>>;

template <class R>
using PackOf = std::conditional_t<R::kGeneral || R::kInput == Input::smoothed, GeneralPack, TunedPack<R>>;

template <class Pack, int N>
NC_DEVICE Extent extent_of(const Pack (&packs)[N], bool two_sided) {
  Extent extent;
  NC_UNROLL
  for (const Pack& pack : packs) extent.include(pack.extent(two_sided));
  return extent;
}

}  // namespace narrowcast::kernels
