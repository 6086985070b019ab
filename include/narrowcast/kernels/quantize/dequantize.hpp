// Codes times their scales, back to floats.
#pragma once

#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/kernels/quantize/position.hpp"

namespace narrowcast::kernels {

// A pack's codes and scale as they come from memory.
struct CodePack {
  uint64_t codes = 0;
  uint32_t scale_bits = 0;
  float addend = -0.0F;  // minus the zero point, or the offset; adding -0 changes nothing
};

template <class R>
NC_DEVICE CodePack load_code_pack(const DequantizeArgs& args, Cell cell, uint32_t count) {
  const std::byte* address = args.codes.row(cell.row) + formats::code_bytes(args.format, cell.column);
  const uint32_t size = formats::code_bytes(args.format, R::kWidth);
  const uint64_t offset = args.scale_grid.offset(args.blocks.scale_of(cell));
  CodePack pack;
  pack.codes = R::kGeneral ? device::load_bytes(address, size, formats::code_bytes(args.format, count))
                           : device::load_bits(address, size);
  pack.scale_bits = device::load_element(args.scales.scale, offset);
  if (args.scales.zero_point) pack.addend = -device::load_float(args.scales.zero_point, offset);
  if (args.offset) pack.addend = device::load_float(args.offset, offset);
  return pack;
}

// The plain product is the answer unless it comes out infinite or NaN, which this reports.
template <DType T, int N>
NC_DEVICE bool try_products(const float (&codes)[N], float factor, device::Words<4>& out) {
  static_assert(N * size_of(T) == sizeof(out));
  uint32_t largest = 0;
  NC_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (T == DType::fp32) {
      out.word[i] = formats::bits_of(codes[i] * factor);
      largest = formats::larger(largest, out.word[i] & ~formats::kSignBit);
    } else {
      out.word[i] = device::pack_halves<T>(codes[2 * i] * factor, codes[2 * i + 1] * factor);
      largest = i == 0 ? out.word[0] : device::max_magnitudes<T>(largest, out.word[i]);
    }
  }
  if constexpr (T == DType::fp32) return largest < formats::kInfinityBits;
  // A half carries into its sign bit exactly if it is at least infinity.
  constexpr uint32_t kRoom = 0x8000 - formats::from_float(T, formats::float_of(formats::kInfinityBits));
  return (((largest & 0x7FFF7FFFU) + kRoom * 0x10001U) & 0x80008000U) == 0;
}

// Rare, so kept small.
template <DType T>
NC_DEVICE void store_one_by_one(Format format, const CodePack& pack, float scale, float global_scale,
                                std::byte* address, uint32_t count) {
  const int bits = formats::code_bits(format);
  NC_NO_UNROLL
  for (uint32_t i = 0; i < count; ++i) {
    const float code = formats::decode(format, (pack.codes >> (i * bits)) & ((1U << bits) - 1)) + pack.addend;
    device::store_element({address, T}, i,
                          formats::from_float(T, formats::dequantized(code, scale, global_scale, T)));
  }
}

// Sixteen bytes of output, of which `count` elements are inside the tensor.
template <class R, DType T>
NC_DEVICE void store_values(const DequantizeArgs& args, Cell cell, uint32_t count, const CodePack& pack,
                            float global_scale) {
  constexpr uint32_t kCount = 16 / size_of(T);
  float codes[kCount];
  device::decode(args.format, pack.codes, codes);
  if (args.scales.zero_point || args.offset) {
    NC_UNROLL
    for (float& code : codes) code += pack.addend;
  }
  const float scale = device::to_float(args.scales.scale.dtype, pack.scale_bits);
  std::byte* address = args.out.row(cell.row) + uint64_t{cell.column} * size_of(T);
  device::Words<4> words;
  if (!try_products<T>(codes, scale * global_scale, words)) [[unlikely]] {
    store_one_by_one<T>(args.format, pack, scale, global_scale, address, formats::smaller(count, kCount));
  } else if (!R::kGeneral || (count >= kCount && device::is_aligned(address, 16))) {
    device::store(address, words);
  } else {
    NC_UNROLL
    for (uint32_t i = 0; i < kCount; ++i) {
      const uint32_t bits = words.word[i * 4 / kCount] >> (i * 8 * size_of(T) % 32);
      if (i < count) device::store_bits(address + size_t{i} * size_of(T), size_of(T), bits);
    }
  }
}

template <class R>
NC_DEVICE void store_any_values(const DequantizeArgs& args, Cell cell, uint32_t count, CodePack pack,
                                float global_scale) {
  static_assert(R::kWidth == 8);
  if (args.dtype == DType::bf16) return store_values<R, DType::bf16>(args, cell, count, pack, global_scale);
  if (args.dtype == DType::fp16) return store_values<R, DType::fp16>(args, cell, count, pack, global_scale);
  NC_NO_UNROLL
  for (uint32_t done = 0; done < count; done += 4) {
    store_values<R, DType::fp32>(args, {cell.row, cell.column + done}, count - done, pack, global_scale);
    pack.codes >>= 4 * formats::code_bits(args.format);
  }
}

template <class R>
NC_KERNEL void dequantize(const DequantizeArgs arguments) {
  const DequantizeArgs args = R::pin(arguments);
  const Bounds bounds{args.rows, args.columns};
  Cell cells[R::kPacks];
  locate<R>(block_number(args.grid), args.slots_per_row, cells);

  device::wait_for_inputs();
  CodePack packs[R::kPacks];
  NC_UNROLL
  for (int i = 0; i < R::kPacks; ++i) {
    if (bounds.contain(cells[i]))
      packs[i] = load_code_pack<R>(args, cells[i], bounds.count(cells[i], R::kWidth));
  }
  const float global_scale = device::load_global_scale(args.scales.global_scale);

  NC_UNROLL
  for (int i = 0; i < R::kPacks; ++i) {
    if (!bounds.contain(cells[i])) continue;
    if constexpr (R::kGeneral) {
      store_any_values<R>(args, cells[i], bounds.count(cells[i], R::kWidth), packs[i], global_scale);
    } else {
      store_values<R, R::kDType>(args, cells[i], R::kWidth, packs[i], global_scale);
    }
  }
}

}  // namespace narrowcast::kernels
