// A wide kernel's output. Each warp finishes patches of its sums in registers and hands them to TMA, so no
// warp waits for another, or for memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/encode.hpp"
#include "narrowcast/device/sm90/copy.hpp"
#include "narrowcast/kernels/activation.hpp"
#include "narrowcast/kernels/sm90/consumer.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
class WideOutput {
  static constexpr uint32_t kPatchColumns = patch_columns(C::kChannels);
  static constexpr int kValues = kPatchRows * kPatchColumns / 32;
  static constexpr int kFloats = formats::smaller(kValues, 16);  // of each lane, that fill rows of 128 bytes
  // With 112 channels the two patches of a chunk overlap, and write the same bytes there.
  static constexpr int kSecondColumn = C::kChannels - kPatchColumns;
  using Patch = float[kValues];

 public:
  NC_DEVICE WideOutput(C::Storage& storage, const Args& args, const Seat<C>& seat)
      : storage_(storage), args_(args), seat_(seat) {}

  NC_DEVICE void write(const Sums<C>& sums) {
    const formats::LinearProblem& problem = args_.problem;
    storage_.terms_full.wait(terms_parity_);
    terms_parity_ ^= 1;
    const Tile tile = storage_.tile;
    // Not unrolled, or the activations and output types would crowd the main loop out of the cache.
    NC_NO_UNROLL
    for (int index = 0; index < 2 * C::kChunks; index += problem.gated ? 2 : 1) {
      // Else the addresses below are worked out before the main loop, which has no registers to keep them.
      hw::pin(seat_.lane);
      Patch patch;
      visit_patch<0, 1>(sums, index, [&](int i, float value) { patch[i] = value; });
      activate(problem.activation, patch);
      if (problem.gated) visit_patch<1, 2>(sums, index + 1, [&](int i, float value) { patch[i] *= value; });
      const uint32_t column = index % 2 * kSecondColumn;
      const uint32_t byte = (tile.channel + column) * size_of(problem.out_dtype);
      store(patch, column, {byte, tile.token + seat_.warp_row(index / 2), tile.batch});
    }
    hw::sync_warp();
    if (seat_.lane == 0) storage_.terms_empty.arrive();
  }

  // Shared memory must outlive the stores that read it.
  NC_DEVICE void drain() { hw::wait_for_stores<0>(); }

 private:
  // Visits the scaled and biased sums of patch `index`, which is one of First, First + Stride and so on.
  template <int First, int Stride, class Visit>
  NC_DEVICE void visit_patch(const Sums<C>& sums, int index, Visit visit) {
    if constexpr (First + Stride < 2 * C::kChunks) {
      if (index != First) return visit_patch<First + Stride, Stride>(sums, index, visit);
    }
    constexpr int kChunk = First / 2;
    constexpr int kSum = First % 2 * kSecondColumn / 2;
    const Affine tokens[]{storage_.terms.token.load(seat_.row(kChunk, 0)),
                          storage_.terms.token.load(seat_.row(kChunk, 2))};
    NC_UNROLL
    for (int i = 0; i < kValues; ++i) {
      visit(i, storage_.terms.template apply<C::kShifted>(sums[kChunk][kSum + i], tokens[i / 2 % 2],
                                                          seat_.column(kSum + i)));
    }
  }

  NC_DEVICE void store(Patch& patch, uint32_t column, hw::Corner at) {
    const DType dtype = args_.problem.out_dtype;
    if (dtype == DType::bf16) return send(at, [&](std::byte* to) { put_halves<DType::bf16>(patch, to); });
    if (dtype == DType::fp16) return send(at, [&](std::byte* to) { put_halves<DType::fp16>(patch, to); });
    if (dtype == DType::fp32) {
      send(at, [&](std::byte* to) { put_floats<0>(patch, to); });
      if constexpr (kValues > kFloats)
        send({at.byte + 128, at.row, at.batch}, [&](std::byte* to) { put_floats<kFloats>(patch, to); });
      return;
    }
    NC_UNROLL
    for (int i = 0; i < kValues; ++i)
      patch[i] = storage_.terms.output.load(column + seat_.column(i)).apply(patch[i]);
    send(at, [&](std::byte* to) {
      if (dtype == DType::e4m3) return put_codes<Format::e4m3>(patch, to);
      if (dtype == DType::e5m2) return put_codes<Format::e5m2>(patch, to);
      put_codes<Format::int8>(patch, to);
    });
  }

  template <class Fill>
  NC_DEVICE void send(hw::Corner at, Fill fill) {
    std::byte* buffer = storage_.patches[seat_.warp * C::kBuffers + next_buffer_++ % C::kBuffers];
    hw::wait_for_stores<C::kBuffers - 1>();
    hw::sync_warp();
    fill(buffer);
    hw::fence_for_async_reads();
    hw::sync_warp();
    if (seat_.lane == 0) hw::store_box(&args_.out, at, buffer);
  }

  // TMA's swizzle, for rows of 16 to 128 bytes.
  template <uint32_t RowBytes>
  static NC_DEVICE uint32_t swizzled(uint32_t row, uint32_t byte) {
    return row * RowBytes + (byte ^ (row * RowBytes / 128 % (RowBytes / 16) * 16));
  }

  NC_DEVICE uint32_t row_of(int i) const { return seat_.lane / 4 + i / 2 % 2 * 8; }

  template <DType T>
  NC_DEVICE void put_halves(const Patch& patch, std::byte* to) const {
    NC_UNROLL
    for (int first = 0; first < kValues; first += 8) {
      device::Words<4> pairs{};
      NC_UNROLL
      for (int i = 0; i < 4; ++i)
        pairs.word[i] = device::narrow_pair<T>(patch[first + 2 * i], patch[first + 2 * i + 1]);
      hw::store_matrices(to + swizzled<2 * kPatchColumns>(seat_.lane % 16, 4 * first + seat_.lane / 16 * 16),
                         pairs);
    }
  }

  template <int First>
  NC_DEVICE void put_floats(const Patch& patch, std::byte* to) const {
    NC_UNROLL
    for (int i = 0; i < kFloats; i += 2) {
      *reinterpret_cast<device::Words<2>*>(to + swizzled<8 * kFloats>(row_of(i), 4 * seat_.column(i))) = {
          {formats::bits_of(patch[First + i]), formats::bits_of(patch[First + i + 1])}};
    }
  }

  // On this target the instructions turn NaN into the contract's code.
  template <Format F>
  NC_DEVICE void put_codes(const Patch& patch, std::byte* to) const {
    NC_UNROLL
    for (int i = 0; i < kValues; i += 4) {
      const uint32_t codes = device::encode_bytes<F>(patch[i], patch[i + 1], patch[i + 2], patch[i + 3]);
      *reinterpret_cast<uint16_t*>(to + swizzled<kPatchColumns>(row_of(0), seat_.column(i))) = codes;
      *reinterpret_cast<uint16_t*>(to + swizzled<kPatchColumns>(row_of(2), seat_.column(i))) = codes >> 16;
    }
  }

  C::Storage& storage_;
  const Args& args_;
  Seat<C> seat_;
  uint32_t terms_parity_ = 0;
  uint32_t next_buffer_ = 0;
};

}  // namespace narrowcast::kernels::sm90
