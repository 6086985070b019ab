// Prepacked codes to 16-bit values: one small type for each format, in the bit order of formats/panels.hpp.
//
// `pair` gives two codes' values times 2^-kScaleUp, and their scale is made 2^kScaleUp times larger. In fp16
// that keeps a scale normal wherever its group's largest weight is.
#pragma once

#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/halves.hpp"
#include "narrowcast/kernels/matmul/weights/arguments.hpp"

namespace narrowcast::kernels {

template <Decoding D, DType T>
struct Decoder;

// What most decoders share.
struct PlainDecoder {
  static constexpr int kEpilogueExponent = 0;  // the epilogue must still multiply by two to this power
  static constexpr int kTableWords = 1;
  static NC_DEVICE void fill_table(uint32_t* /*table*/, uint32_t /*threads*/, Format /*format*/) {}
};

// An integer becomes the low mantissa bits of kBase, which is then taken away. Both steps are exact, and the
// second also adds `whole`: the whole part of a zero point or offset, as `prepare` gives it.
template <DType T>
struct Decoder<Decoding::int4, T> : PlainDecoder {
  using Halves = device::Halves<T>;
  static constexpr int kScaleUp = T == DType::fp16 ? 2 : 0;
  static constexpr Halves kBase = Halves::power_of_two(T == DType::fp16 ? 8 : 7);

  static NC_DEVICE Halves prepare(Halves whole) { return whole - Halves{kBase.bits | 0x80008}; }
  static NC_DEVICE Halves pair(uint32_t word, int index, Halves whole = prepare({})) {
    return Halves{device::mask_and_flip(word >> 4 * index, 0xF000F, kBase.bits | 0x80008)} + whole;
  }
};

template <DType T>
struct Decoder<Decoding::int4_by_16, T> : Decoder<Decoding::int4, T> {};

template <>
struct Decoder<Decoding::int8, DType::fp16> : PlainDecoder {
  using Halves = device::Halves<DType::fp16>;
  static constexpr int kScaleUp = 6;
  static constexpr Halves kBase = Halves::power_of_two(4);

  static NC_DEVICE Halves prepare(Halves whole) { return whole - Halves{kBase.bits | 0x800080}; }
  static NC_DEVICE Halves pair(uint32_t word, int index, Halves whole = prepare({})) {
    return Halves{device::mask_and_flip(word >> 8 * index, 0xFF00FF, kBase.bits | 0x800080)} + whole;
  }
};

// The mantissa holds only seven bits, so the sign bit doubles the base that is taken away.
template <>
struct Decoder<Decoding::int8, DType::bf16> : PlainDecoder {
  using Halves = device::Halves<DType::bf16>;
  static constexpr int kScaleUp = 0;
  static constexpr Halves kBase = Halves::power_of_two(7);

  static NC_DEVICE Halves prepare(Halves whole) { return whole; }
  static NC_DEVICE Halves pair(uint32_t word, int index, Halves whole) { return pair(word, index) + whole; }
  static NC_DEVICE Halves pair(uint32_t word, int index) {
    const auto on_base = [&](uint32_t mask) {
      return Halves{device::mask_and_flip(word >> 8 * index, mask, kBase.bits)};
    };
    return on_base(0x7F007F) - on_base(0x800080);
  }
};

template <DType T>
struct Decoder<Decoding::e4m3, T> : PlainDecoder {
  using Halves = device::Halves<T>;
  static constexpr int kScaleUp = T == DType::fp16 ? 7 : 0;

  static NC_DEVICE Halves pair(uint32_t word, int index) {
    return Halves::template of_e4m3<kScaleUp>(word, index);
  }
};

// Put at the bottom of the exponent, an FP4 code means its value times 2^-kFp4Bias.
template <DType T>
inline constexpr int kFp4Bias = T == DType::fp16 ? 14 : 126;  // NOLINT(*-c-style-cast): there is none

// Two pairs at a time move their magnitudes away from their signs. Then each needs only a shift and a mask.
template <DType T>
NC_DEVICE device::Halves<T> tiny_fp4(uint32_t word, int index) {
  if constexpr (T == DType::fp16) {
    const uint32_t signs = index % 2 == 0 ? word << 4 : word;
    const uint32_t two = device::select_bits(0x0E0E0E0E, index % 2 == 0 ? word << 1 : word >> 3, signs);
    return {(index < 2 ? two << 8 : two) & 0x8E008E00};
  } else {
    const uint32_t signs = index < 2 ? word << 8 : word;
    const uint32_t two = device::select_bits(0x01FF01FF, index < 2 ? word << 2 : word >> 6, signs);
    return {(index % 2 == 0 ? two << 4 : two) & 0x81C081C0};
  }
}

template <DType T>
struct Decoder<Decoding::e2m1, T> : PlainDecoder {
  static constexpr int kScaleUp = T == DType::fp16 ? 1 : 0;

  static NC_DEVICE device::Halves<T> pair(uint32_t word, int index) {
    return tiny_fp4<T>(word, index).times_power_of_two(kFp4Bias<T> - kScaleUp);
  }
};

// An e4m3 scale is small enough to take in most of the bias, which saves a multiplication.
template <DType T>
struct Decoder<Decoding::nvfp4, T> : PlainDecoder {
  static constexpr int kScaleUp = T == DType::fp16 ? 7 : 118;
  static constexpr int kEpilogueExponent = kFp4Bias<T> - kScaleUp;

  static NC_DEVICE device::Halves<T> pair(uint32_t word, int index) { return tiny_fp4<T>(word, index); }
};

// Each format is a constant, since decoding any format reads a table in global memory.
template <DType T>
NC_DEVICE uint32_t table_entry(Format format, uint32_t code) {
  float values[2];
  device::decode(Format::e4m3, code, values);
  if (format == Format::hif8) values[0] = formats::hif8::decode(code);
  if (format == Format::e5m2) device::decode(Format::e5m2, code, values);
  if (format == Format::e4m3fnuz) device::decode(Format::e4m3fnuz, code, values);
  return device::Halves<T>::of(values[0], 0).bits;
}

// This looks any one-byte float up in a table in shared memory. Each bank has a copy, so that lanes never
// conflict.
template <DType T>
struct Decoder<Decoding::banked_table, T> : PlainDecoder {
  static constexpr int kScaleUp = 0;
  static constexpr int kTableWords = 256 * 32;

  static NC_DEVICE void fill_table(uint32_t* table, uint32_t threads, Format format) {
    NC_NO_UNROLL
    for (uint32_t code = device::thread_index(); code < 256; code += threads) {
      const uint32_t value = table_entry<T>(format, code);
      NC_UNROLL
      for (uint32_t i = 0; i < 8; ++i)
        reinterpret_cast<device::Words<4>*>(table)[8 * code + (code + i) % 8] = {
            {value, value, value, value}};
    }
  }

  static NC_DEVICE device::Halves<T> pair(uint32_t word, int index, const uint32_t* of_lane) {
    const auto value = [&](int byte) { return of_lane[32 * device::select_bytes(word, 0x4440 + byte)]; };
    return {value(2 * index) + (value(2 * index + 1) << 16)};
  }
};

// Likewise, with one copy of the table.
template <DType T>
struct Decoder<Decoding::table, T> : PlainDecoder {
  static constexpr int kScaleUp = 0;

  static NC_DEVICE void fill_table(uint32_t* table, uint32_t threads, Format format) {
    NC_NO_UNROLL
    for (uint32_t code = device::thread_index(); code < 256; code += threads)
      device::store_shared(table + code, table_entry<T>(format, code));
  }

  static NC_DEVICE device::Halves<T> pair(uint32_t word, int index, const uint32_t* table) {
    const auto value = [&](int byte) {
      return device::load_shared<uint32_t>(table + device::select_bytes(word, 0x4440 + byte));
    };
    return {value(2 * index) + (value(2 * index + 1) << 16)};
  }
};

}  // namespace narrowcast::kernels
