// The epilogue of a persistent weight-only kernel. A thread has two neighbouring channels, so a warp fills
// whole sectors straight from its registers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/kernels/matmul/epilogue/value.hpp"
#include "narrowcast/kernels/matmul/sm90/consumer.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
class DirectEpilogue {
  static constexpr int kValues = 32;
  static constexpr int kSubtiles = C::kColumns / 2 / kValues;
  using Subtile = float[kValues];

 public:
  NC_DEVICE DirectEpilogue(C::Storage& /*storage*/, const Args& args, const AccumulatorLayout<C>& layout)
      : problem_(args.problem), layout_(layout) {}

  // With a gate, the second chunk is the up projection.
  template <class Scales>
  NC_DEVICE void write(const Tile& tile, Scales& scales, const Sums<C>& sums) {
    constexpr bool kMayGate = C::kChunks == 2;
    const int end = kMayGate && !problem_.gated ? 2 * kSubtiles : kSubtiles;
    // The loop stays rolled, or the activations and output types would crowd the main loop out of the cache.
    NC_NO_UNROLL
    for (int index = 0; index < end; ++index) {
      if (C::kGrouped && index % kSubtiles * 2 * kValues >= tile.rows) continue;
      Subtile subtile;
      finish_values<kMayGate, false>(
          problem_, subtile,
          [&](auto up, Subtile& values) {
            constexpr int kUp = decltype(up)::value ? kSubtiles : 0;
            project<kUp>(sums, index + kUp, scales, values);
          },
          nullptr);
      const uint32_t channel = tile.channel + layout_.row(kMayGate ? index / kSubtiles : 0, 0);
      const uint32_t token = layout_.column(index % kSubtiles * kValues);
      const int tokens = channel < problem_.n ? static_cast<int>(tile.rows - token) : 0;
      std::byte* to =
          problem_.out.at(tile.output_row + token, uint64_t{channel} * size_of(problem_.out_dtype));
      if (problem_.out_dtype == DType::bf16) {
        store<DType::bf16>(subtile, to, tokens);
      } else if (problem_.out_dtype == DType::fp16) {
        store<DType::fp16>(subtile, to, tokens);
      } else {
        store<DType::fp32>(subtile, to, tokens);
      }
    }
  }

  NC_DEVICE void drain() {}

 private:
  // Registers can be indexed only by constants, so each subtile has a branch.
  template <int First, class Scales>
  NC_DEVICE void project(const Sums<C>& sums, int index, Scales& scales, Subtile& subtile) const {
    if constexpr (First + 1 < C::kChunks * kSubtiles) {
      if (index != First) return project<First + 1>(sums, index, scales, subtile);
    }
    constexpr int kChunk = First / kSubtiles;
    const ScaleAndBias channels[]{scales.channel.load(layout_.row(kChunk, 0)),
                                  scales.channel.load(layout_.row(kChunk, 2))};
    NC_UNROLL
    for (int i = 0; i < kValues; ++i)
      subtile[i] = scaled_and_biased(sums[kChunk][First % kSubtiles * kValues + i], 1, channels[i / 2 % 2]);
  }

  template <DType T>
  NC_DEVICE void store(const Subtile& subtile, std::byte* to, int tokens) const {
    NC_UNROLL
    for (int i = 0; i < kValues / 2; ++i) {
      const int token = i / 2 * 8 + i % 2;
      const float low = subtile[i / 2 * 4 + i % 2];
      const float high = subtile[i / 2 * 4 + i % 2 + 2];
      if (token >= tokens) continue;
      if constexpr (T == DType::fp32) {
        device::store(to + token * problem_.out.row_bytes,
                      device::Words<2>{{formats::bits_of(low), formats::bits_of(high)}});
      } else {
        device::store(to + token * problem_.out.row_bytes, device::pack_halves<T>(low, high));
      }
    }
  }

  const problem::Linear& problem_;
  AccumulatorLayout<C> layout_;
};

}  // namespace narrowcast::kernels::sm90
