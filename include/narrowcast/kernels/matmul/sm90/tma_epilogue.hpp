// The epilogue of a persistent kernel with 8-bit operands. Each warp finishes subtiles of its sums in
// registers and hands them to TMA, so no warp waits for another, or for memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/encode.hpp"
#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/kernels/matmul/epilogue/value.hpp"
#include "narrowcast/kernels/matmul/sm90/consumer.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
class TmaEpilogue {
  static constexpr uint32_t kSubtileColumns = subtile_columns(C::kChannels);
  static constexpr int kValues = kSubtileRows * kSubtileColumns / 32;
  static constexpr int kFloats = formats::smaller(kValues, 16);  // of each lane, that fill rows of 128 bytes
  // With 112 channels the two subtiles of a chunk overlap, and write the same bytes there.
  static constexpr int kSecondColumn = C::kColumns - kSubtileColumns;
  // A chunk has two subtiles. The up projection is the gate's other subtile, or the chunk beside the gate.
  static constexpr int kToUp = C::kChunksAcross ? 2 : 1;
  static constexpr int kGateStride = C::kChunksAcross ? 1 : 2;

 public:
  using Subtile = float[kValues];

  NC_DEVICE TmaEpilogue(C::Storage& storage, const Args& args, const AccumulatorLayout<C>& layout)
      : storage_(storage), args_(args), layout_(layout) {}

  template <class Scales>
  NC_DEVICE void write(const Tile& tile, Scales& scales, const Sums<C>& sums) {
    const problem::Linear& problem = args_.problem;
    if (!problem.gated && problem.out_dtype == DType::bf16) {
      if (problem.activation == Activation::identity)
        return write_unrolled<Activation::identity>(tile, scales, sums);
      if constexpr (!C::kGrouped) {
        if (problem.activation == Activation::gelu)
          return write_unrolled<Activation::gelu>(tile, scales, sums);
        if (problem.activation == Activation::silu)
          return write_unrolled<Activation::silu>(tile, scales, sums);
      }
    }
    const int end = C::kChunksAcross && problem.gated ? 2 : 2 * C::kChunks;
    // The loop stays rolled, or the activations and output types would crowd the main loop out of the cache.
    NC_NO_UNROLL
    for (int index = 0; index < end; index += problem.gated ? kGateStride : 1) {
      Subtile subtile;
      finish(index, scales, sums, subtile);
      store(subtile, origin_of(tile, index, problem.out_dtype));
    }
  }

  // Shared memory must outlive the stores that read it.
  NC_DEVICE void drain() { hw::wait_for_stores<0>(); }

 protected:
  NC_DEVICE hw::BoxOrigin origin_of(const Tile& tile, int index, DType dtype) const {
    const auto [clipped_row, row] = output_origin(tile, layout_.warp_row(index / 2));
    return {(tile.channel + column_of(index)) * size_of(dtype), clipped_row, row};
  }

  // The usual options take no branch, and one subtile's arithmetic overlaps another's waits.
  template <Activation A, class Scales>
  NC_DEVICE void write_unrolled(const Tile& tile, Scales& scales, const Sums<C>& sums) {
    hw::pin(layout_.lane);
    NC_UNROLL
    for (int index = 0; index < 2 * C::kChunks; ++index) {
      Subtile subtile;
      project<0, 1>(sums, index, scales, subtile);
      activate<false>(A, {}, subtile);
      send(origin_of(tile, index, DType::bf16), [&](std::byte* to) { put_halves<DType::bf16>(subtile, to); });
    }
  }

  template <class Scales>
  NC_DEVICE void finish(int index, Scales& scales, const Sums<C>& sums, Subtile& subtile) {
    // Without this, the addresses below are worked out before the main loop, which has no registers to keep
    // them.
    hw::pin(layout_.lane);
    finish_values<true, !C::kGrouped>(
        args_.problem, subtile,
        [&](auto up, Subtile& values) {
          constexpr bool kUp = decltype(up)::value;
          project<kUp * kToUp, kUp ? kGateStride : 1>(sums, index + kUp * kToUp, scales, values);
        },
        [&](int i) { return scales.output.load(column_of(index) + layout_.column(i)); });
  }

  // The warp's next buffer, once TMA has read what it held.
  NC_DEVICE std::byte* free_buffer() {
    hw::wait_for_stores<C::kStoreBuffers - 1>();
    hw::sync_warp();
    return storage_.subtiles[layout_.warp * C::kStoreBuffers + next_buffer_ % C::kStoreBuffers];
  }

  static NC_INLINE constexpr uint32_t column_of(int index) {
    return (C::kChunksAcross ? index / 2 * C::kColumns : 0) + index % 2 * kSecondColumn;
  }

  // Scales and biases subtile `index`, which is one of First, First + Stride and so on. Registers can be
  // indexed only by constants, so each subtile has a branch.
  template <int First, int Stride, class Scales>
  NC_DEVICE void project(const Sums<C>& sums, int index, Scales& scales, Subtile& values) {
    if constexpr (First + Stride < 2 * C::kChunks) {
      if (index != First) return project<First + Stride, Stride>(sums, index, scales, values);
    }
    constexpr int kChunk = First / 2;
    constexpr int kSum = First % 2 * kSecondColumn / 2;
    const ScaleAndOffset tokens[]{scales.token.load(layout_.row(kChunk, 0)),
                                  scales.token.load(layout_.row(kChunk, 2))};
    NC_UNROLL
    for (int i = 0; i < kValues; ++i) {
      values[i] = scales.template apply<C::kAddsOffset>(sums[kChunk][kSum + i], tokens[i / 2 % 2],
                                                        column_of(First) + layout_.column(i));
    }
  }

  NC_DEVICE void store(const Subtile& subtile, hw::BoxOrigin at) {
    const DType dtype = args_.problem.out_dtype;
    if (dtype == DType::bf16) return send(at, [&](std::byte* to) { put_halves<DType::bf16>(subtile, to); });
    if (dtype == DType::fp16) return send(at, [&](std::byte* to) { put_halves<DType::fp16>(subtile, to); });
    if (dtype == DType::fp32 || C::kGrouped) {
      send(at, [&](std::byte* to) { put_floats<0>(subtile, to); });
      if constexpr (kValues > kFloats)
        send({at.byte + 128, at.row, at.matrix}, [&](std::byte* to) { put_floats<kFloats>(subtile, to); });
      return;
    }
    send(at, [&](std::byte* to) {
      if (dtype == DType::e4m3) return put_codes<Format::e4m3>(subtile, to);
      if (dtype == DType::e5m2) return put_codes<Format::e5m2>(subtile, to);
      put_codes<Format::int8>(subtile, to);
    });
  }

  template <class Fill>
  NC_DEVICE void send(hw::BoxOrigin at, Fill fill) {
    std::byte* buffer = free_buffer();
    ++next_buffer_;
    fill(buffer);
    hw::fence_for_async_reads();
    hw::sync_warp();
    if (layout_.lane == 0) hw::store_box(&args_.out, at, buffer);
  }

  // TMA's swizzle, for rows of 16 to 128 bytes.
  template <uint32_t RowBytes>
  static NC_DEVICE uint32_t swizzled(uint32_t row, uint32_t byte) {
    return row * RowBytes + (byte ^ (row * RowBytes / 128 % (RowBytes / 16) * 16));
  }

  NC_DEVICE uint32_t row_of(int i) const { return layout_.lane / 4 + i / 2 % 2 * 8; }

  template <DType T>
  NC_DEVICE void put_halves(const Subtile& subtile, std::byte* to) const {
    NC_UNROLL
    for (int first = 0; first < kValues; first += 8) {
      device::Words<4> pairs{};
      NC_UNROLL
      for (int i = 0; i < 4; ++i)
        pairs.word[i] = device::pack_halves<T>(subtile[first + 2 * i], subtile[first + 2 * i + 1]);
      hw::store_matrices(
          to + swizzled<2 * kSubtileColumns>(layout_.lane % 16, 4 * first + layout_.lane / 16 * 16), pairs);
    }
  }

  template <int First>
  NC_DEVICE void put_floats(const Subtile& subtile, std::byte* to) const {
    NC_UNROLL
    for (int i = 0; i < kFloats; i += 2) {
      *reinterpret_cast<device::Words<2>*>(to + swizzled<8 * kFloats>(row_of(i), 4 * layout_.column(i))) = {
          {formats::bits_of(subtile[First + i]), formats::bits_of(subtile[First + i + 1])}};
    }
  }

  // On this target the instructions turn NaN into the contract's code.
  template <Format F>
  NC_DEVICE void put_codes(const Subtile& subtile, std::byte* to) const {
    NC_UNROLL
    for (int i = 0; i < kValues; i += 4) {
      const uint32_t codes =
          device::encode_bytes<F>(subtile[i], subtile[i + 1], subtile[i + 2], subtile[i + 3]);
      *reinterpret_cast<uint16_t*>(to + swizzled<kSubtileColumns>(row_of(0), layout_.column(i))) = codes;
      *reinterpret_cast<uint16_t*>(to + swizzled<kSubtileColumns>(row_of(2), layout_.column(i))) =
          codes >> 16;
    }
  }

  C::Storage& storage_;
  const Args& args_;
  AccumulatorLayout<C> layout_;
  uint32_t next_buffer_ = 0;
};

}  // namespace narrowcast::kernels::sm90
