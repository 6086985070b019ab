// The produce stage: values that are worked out from the input, and rounded as if they had been stored.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/kernels/activation.hpp"
#include "narrowcast/kernels/pack.hpp"
#include "narrowcast/kernels/unaligned.hpp"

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
NC_DEVICE NarrowPack<T, kChunk> narrowed(const Chunk& chunk) {
  NarrowPack<T, kChunk> pack;
  NC_UNROLL
  for (int i = 0; i < kChunk; i += 2)
    pack.words.word[i / 2] = device::narrow_pair<T>(chunk.value[i], chunk.value[i + 1]);
  return pack;
}

// Rounds to `dtype`, and stores the first `count` values.
template <class R>
NC_DEVICE PackOf<R> round_and_store(const Chunk& chunk, DType dtype, std::byte* address, uint32_t count) {
  if constexpr (!R::kGeneral) {
    const auto pack = narrowed<R::kDType>(chunk);
    if (count != 0) device::store(address, pack.words);
    return pack;
  } else if (dtype == DType::fp32) {
    device::Words<kChunk> words{};
    NC_UNROLL
    for (int i = 0; i < kChunk; ++i) words.word[i] = formats::bits_of(chunk.value[i]);
    store_words(address, count, words);
    return {chunk};
  } else {
    const auto words =
        dtype == DType::fp16 ? narrowed<DType::fp16>(chunk).words : narrowed<DType::bf16>(chunk).words;
    store_words(address, count, words);
    return {widened(words, dtype)};
  }
}

// The pack to quantize, which also goes to `y` if the caller wants it.
template <class R>
NC_DEVICE PackOf<R> produced(const formats::Source& x, const Slot& slot, const Chunk& chunk) {
  if (!x.keeps_y) return round_and_store<R>(chunk, x.dtype, nullptr, 0);
  return round_and_store<R>(chunk, x.dtype, x.y.at(slot.row, uint64_t{slot.column} * size_of(x.dtype)),
                            slot.count);
}

// A row of the input is the gate, and then the values that it multiplies.
template <class R>
NC_DEVICE PackOf<R> load_gated(const formats::Source& x, const Slot& slot) {
  const auto gates = load_values<R>(slot.values, x.dtype, slot.count);
  const Chunk up =
      load_values<R>(slot.values + uint64_t{x.columns} * size_of(x.dtype), x.dtype, slot.count).chunk(0);
  Chunk gate = gates.chunk(0);
  if (x.activation == Activation::silu) [[likely]] {
    activate(Activation::silu, gate.value);
  } else {
    activate(x.activation, gate.value);
  }
  NC_UNROLL
  for (int i = 0; i < kChunk; ++i) gate.value[i] *= up.value[i];
  return produced<R>(x, slot, gate);
}

template <class R>
NC_DEVICE PackOf<R> load_pack(const formats::Source& x, const Slot& slot) {
  if constexpr (R::kGeneral || R::kInput == Input::gated) {
    if (x.producer == formats::Producer::gate) return load_gated<R>(x, slot);
  }
  return PackOf<R>::load(x, slot);
}

// Without a producer, this issues every load before any is used.
template <class R>
NC_DEVICE void load_packs(const formats::Source& x, const Slot (&slots)[R::kPacks],
                          PackOf<R> (&packs)[R::kPacks]) {
  NC_UNROLL
  for (int i = 0; i < R::kPacks; ++i) packs[i] = load_pack<R>(x, slots[i]);
}

}  // namespace narrowcast::kernels
