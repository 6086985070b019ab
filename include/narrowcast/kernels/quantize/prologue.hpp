// The prologue: values that are worked out from the input, and rounded as if they had been stored.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/kernels/activation.hpp"
#include "narrowcast/kernels/quantize/pack.hpp"
#include "narrowcast/kernels/quantize/unaligned.hpp"

namespace narrowcast::kernels {

template <class R>
NC_DEVICE PackOf<R> load_values(const std::byte* address, DType dtype, uint32_t count) {
  if constexpr (R::kGeneral) {
    return {load_chunk(address, dtype, count)};
  } else {
    return PackOf<R>::load_at(address, count);
  }
}

template <DType T>
NC_DEVICE HalfPack<T, kChunk> to_halves(const Chunk& chunk) {
  HalfPack<T, kChunk> pack;
  NC_UNROLL
  for (int i = 0; i < kChunk; i += 2)
    pack.words.word[i / 2] = device::pack_halves<T>(chunk.value[i], chunk.value[i + 1]);
  return pack;
}

// Rounds to `dtype`, and stores the first `count` values.
template <class R>
NC_DEVICE PackOf<R> round_and_store(const Chunk& chunk, DType dtype, std::byte* address, uint32_t count) {
  const auto store = [=](const auto& words) {
    if (R::kGeneral || R::kInput == Input::ragged) return store_words(address, count, words);
    if constexpr (R::kInput == Input::by_fours) {
      store_fours<device::Words<2>>(address, count, {{words.word[0], words.word[1]}},
                                    {{words.word[2], words.word[3]}});
    } else if (count != 0) {
      device::store(address, words);
    }
  };
  if constexpr (size_of(R::kDType) == 2) {
    const auto pack = to_halves<R::kDType>(chunk);
    store(pack.words);
    return {pack};
  } else if (dtype == DType::fp32) {
    device::Words<kChunk> words{};
    NC_UNROLL
    for (int i = 0; i < kChunk; ++i) words.word[i] = formats::bits_of(chunk.value[i]);
    store(words);
    return {{chunk}};
  } else {
    const auto words =
        dtype == DType::fp16 ? to_halves<DType::fp16>(chunk).words : to_halves<DType::bf16>(chunk).words;
    store(words);
    return {{widened(words, dtype)}};
  }
}

// The pack to quantize, which also goes to `y` if the caller wants it.
template <class R>
NC_DEVICE PackOf<R> finish_prologue(const problem::Source& x, const Slot& slot, const Chunk& chunk) {
  if (!x.keeps_y) return round_and_store<R>(chunk, x.dtype, nullptr, 0);
  return round_and_store<R>(chunk, x.dtype, x.y.at(slot.row, uint64_t{slot.column} * size_of(x.dtype)),
                            slot.count);
}

// A row of the input is the gate, and then the values that it multiplies.
template <class R>
NC_DEVICE PackOf<R> load_gated(const problem::Source& x, const Slot& slot) {
  const auto gates = load_values<R>(slot.values, x.dtype, slot.count);
  const auto ups = load_values<R>(slot.values + uint64_t{x.columns} * size_of(x.dtype), x.dtype, slot.count);
  Chunk gate = gates.chunk(0);
  Chunk up = ups.chunk(0);
  if (x.activation == Activation::silu) [[likely]] {
    activate(Activation::silu, {}, gate.value);
  } else {
    activate(x.activation, x.swiglu, gate.value);
    adjust_up(x.activation, x.swiglu, up.value);
  }
  NC_UNROLL
  for (int i = 0; i < kChunk; ++i) gate.value[i] *= up.value[i];
  return finish_prologue<R>(x, slot, gate);
}

template <class R>
NC_DEVICE PackOf<R> load_pack(const problem::Source& x, const Slot& slot) {
  if constexpr (R::kGeneral || R::kGates) {
    if (x.prologue == problem::Prologue::gate) return load_gated<R>(x, slot);
  }
  if constexpr (R::kInput == Input::smoothed) {
    return {times_channel_scale(HalfPack<R::kDType, kChunk>::load(x, slot).chunk(0), x, slot)};
  } else {
    return PackOf<R>::load(x, slot);
  }
}

// Without a prologue, this issues every load before any is used. It recurses, since nvcc will not unroll a
// loop that holds every activation, and would put the packs in memory.
template <class R, int First = 0>
NC_DEVICE void load_packs(const problem::Source& x, const Slot (&slots)[R::kPacks],
                          PackOf<R> (&packs)[R::kPacks]) {
  if constexpr (R::kInput == Input::smoothed) {
    const auto values = HalfPack<R::kDType, kChunk>::load(x, slots[First]);
    if constexpr (First + 1 < R::kPacks) load_packs<R, First + 1>(x, slots, packs);
    packs[First] = {times_channel_scale(values.chunk(0), x, slots[First])};
  } else {
    packs[First] = load_pack<R>(x, slots[First]);
    if constexpr (First + 1 < R::kPacks) load_packs<R, First + 1>(x, slots, packs);
  }
}

}  // namespace narrowcast::kernels
