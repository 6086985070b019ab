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
  NC_DEVICE DirectEpilogue(C::Storage& storage, const Args& args, const AccumulatorLayout<C>& layout)
      : storage_(storage), problem_(args.problem), layout_(layout) {}

  NC_DEVICE void write(const Sums<C>& sums) {
    storage_.epilogue_full.wait(epilogue_parity_);
    epilogue_parity_ ^= 1;
    const Tile tile = storage_.tile;
    const ScaleAndBias channels[]{storage_.epilogue.channel.load(layout_.row(0, 0)),
                                  storage_.epilogue.channel.load(layout_.row(0, 2))};
    hw::sync_warp();
    if (layout_.lane == 0) storage_.epilogue_empty.arrive();
    const uint32_t channel = tile.channel + layout_.row(0, 0);
    // The loop stays rolled, or the activations and output types would crowd the main loop out of the cache.
    NC_NO_UNROLL
    for (int index = 0; index < kSubtiles; ++index) {
      Subtile subtile;
      finish_values<true>(
          problem_, subtile,
          [&](FirstProjection, Subtile& values) { project<0>(sums, index, channels, values); }, nullptr);
      const uint32_t token = layout_.column(index * kValues);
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
  template <int First>
  NC_DEVICE void project(const Sums<C>& sums, int index, const ScaleAndBias (&channels)[2],
                         Subtile& subtile) const {
    if constexpr (First + 1 < kSubtiles) {
      if (index != First) return project<First + 1>(sums, index, channels, subtile);
    }
    NC_UNROLL
    for (int i = 0; i < kValues; ++i)
      subtile[i] = scaled_and_biased(sums[0][First * kValues + i], 1, channels[i / 2 % 2]);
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

  C::Storage& storage_;
  const problem::Linear& problem_;
  AccumulatorLayout<C> layout_;
  uint32_t epilogue_parity_ = 0;
};

}  // namespace narrowcast::kernels::sm90
