// The epilogue of a persistent weight-only kernel. A thread has two neighbouring channels, so a warp fills
// whole sectors straight from its registers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/kernels/matmul/epilogue/store.hpp"
#include "narrowcast/kernels/matmul/sm90/consumer.hpp"

namespace narrowcast::kernels::sm90 {

// In a grouped kernel, a warp of the up projection passes its values to the gate's warp, this many a lane at
// a time.
inline constexpr int kExchangedValues = 16;

template <class C>
class DirectEpilogue {
  static constexpr int kValues = C::kGrouped ? kExchangedValues : 32;
  static constexpr int kSubtiles = C::kColumns / 2 / kValues;
  static constexpr uint32_t kPairs = C::kConsumers / 64;  // of warps
  static constexpr DType kUsualOutput = C::kFp8 ? DType::bf16 : C::kValues;
  using Subtile = float[kValues];

 public:
  NC_DEVICE DirectEpilogue(C::Storage& storage, const Args& args, const AccumulatorLayout<C>& layout)
      : storage_(storage), problem_(args.problem), layout_(layout) {}

  template <class Scales>
  NC_DEVICE void write(const Tile& tile, Scales& scales, const Sums<C>& sums) {
    const int end = C::kGrouped ? static_cast<int>(tile.rows - 1) / (2 * kValues) + 1 : kSubtiles;
    if (!problem_.gated && problem_.activation == Activation::identity && problem_.out_dtype == kUsualOutput)
      return write_plain(tile, scales, sums, end);
    // The loop stays rolled, or the activations and output types would crowd the main loop out of the cache.
    NC_NO_UNROLL
    for (int index = 0; index < formats::smaller(end, kSubtiles); ++index) {
      if constexpr (C::kGrouped) hw::pin(layout_.lane);  // there are no registers to keep addresses in
      const ScaleAndBias channels[]{scales.channel.load(layout_.row(0, 0)),
                                    scales.channel.load(layout_.row(0, 2))};
      Subtile subtile;
      project<0>(sums, index, scales, channels, subtile);
      if constexpr (C::kGrouped) {
        if (problem_.gated) exchange(subtile);
        if (problem_.gated && layout_.warp >= kPairs) continue;
      }
      finish_values<C::kGrouped, false>(
          problem_, subtile,
          [&](auto up, Subtile& values) {
            if constexpr (decltype(up)::value) read_up(values);
          },
          nullptr);
      Place place = place_of(tile, index, problem_.out_dtype);
      if (problem_.out_dtype == DType::bf16) {
        store<DType::bf16>(subtile, place);
      } else if (problem_.out_dtype == DType::fp16) {
        store<DType::fp16>(subtile, place);
      } else {
        store<DType::fp32>(subtile, place);
      }
    }
  }

  NC_DEVICE void drain() {}

 private:
  // Where a thread's next token goes, and how many rows are live from there on.
  struct Place {
    std::byte* address;
    int tokens;
  };

  NC_DEVICE Place place_of(const Tile& tile, int index, DType dtype) const {
    const uint32_t channel = tile.channel + layout_.row(0, 0);
    const uint32_t token = layout_.column(index * kValues);
    return {problem_.out.at(tile.output_row + token, uint64_t{channel} * size_of(dtype)),
            channel < problem_.n ? static_cast<int>(tile.rows - token) : 0};
  }

  // Where K is short, the rolled loop's branches would take longer than the MMAs.
  template <class Scales>
  NC_DEVICE void write_plain(const Tile& tile, Scales& scales, const Sums<C>& sums, int end) {
    hw::pin(layout_.lane);
    const ScaleAndBias channels[]{scales.channel.load(layout_.row(0, 0)),
                                  scales.channel.load(layout_.row(0, 2))};
    Place place = place_of(tile, 0, kUsualOutput);
    NC_UNROLL
    for (int index = 0; index < kSubtiles; ++index) {
      if (index % 2 == 0 && index >= end) return;
      Subtile subtile;
      scale_subtile(sums, index, scales, channels, subtile);
      store<kUsualOutput>(subtile, place);
    }
  }

  // Registers can be indexed only by constants, so each subtile has a branch.
  template <int First, class Scales>
  NC_DEVICE void project(const Sums<C>& sums, int index, Scales& scales, const ScaleAndBias (&channels)[2],
                         Subtile& subtile) const {
    if constexpr (First + 1 < kSubtiles) {
      if (index != First) return project<First + 1>(sums, index, scales, channels, subtile);
    }
    scale_subtile(sums, First, scales, channels, subtile);
  }

  // `index` must be known when this is compiled.
  template <class Scales>
  NC_DEVICE void scale_subtile(const Sums<C>& sums, int index, Scales& scales,
                               const ScaleAndBias (&channels)[2], Subtile& subtile) const {
    NC_UNROLL
    for (int i = 0; i < kValues; ++i) {
      const int sum = index * kValues + i;
      const float of_token = C::kScalesTokens ? scales.token.load(layout_.column(sum)).scale : 1;
      subtile[i] = scaled_and_biased(sums[0][sum], of_token, channels[i / 2 % 2]);
    }
  }

  NC_DEVICE Float4& exchanged(int i) const {
    return reinterpret_cast<Float4*>(
        storage_.buffer)[(layout_.warp % kPairs * kValues + i) / 4 * 32 + layout_.lane];
  }

  // The first barrier waits until the gate's warp has read the subtile before.
  NC_DEVICE void exchange(const Subtile& subtile) const {
    hw::sync_pair(layout_.warp % kPairs);
    NC_UNROLL
    for (int i = 0; i < kValues; i += 4) {
      if (layout_.warp >= kPairs)
        exchanged(i) = {{subtile[i], subtile[i + 1], subtile[i + 2], subtile[i + 3]}};
    }
    hw::sync_pair(layout_.warp % kPairs);
  }

  NC_DEVICE void read_up(Subtile& values) const {
    NC_UNROLL
    for (int i = 0; i < kValues; ++i) values[i] = exchanged(i / 4 * 4).value[i % 4];
  }

  // Moves `place` on to the next subtile. A thread's tokens come in pairs that are 8 apart.
  template <DType T>
  NC_DEVICE void store(const Subtile& subtile, Place& place) const {
    auto& [to, tokens] = place;
    NC_UNROLL
    for (int i = 0; i < kValues / 2; ++i) {
      const float low = subtile[i / 2 * 4 + i % 2];
      const float high = subtile[i / 2 * 4 + i % 2 + 2];
      const bool live = i / 2 * 8 + i % 2 < tokens;
      if constexpr (T == DType::fp32) {
        if (live) device::store(to, device::Words<2>{{formats::bits_of(low), formats::bits_of(high)}});
      } else {
        hw::store_word(to, device::pack_halves<T>(low, high), live);
      }
      to += (i % 2 == 0 ? 1 : 7) * problem_.out.row_bytes;
    }
    tokens -= 2 * kValues;
  }

  C::Storage& storage_;
  const problem::Linear& problem_;
  AccumulatorLayout<C> layout_;
};

}  // namespace narrowcast::kernels::sm90
