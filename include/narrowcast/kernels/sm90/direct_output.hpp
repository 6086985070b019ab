// A wide weight-only kernel's output. A thread has two neighbouring channels, so a warp fills whole sectors
// straight from its registers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/kernels/activation.hpp"
#include "narrowcast/kernels/sm90/consumer.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
class DirectOutput {
  static constexpr int kValues = 32;
  static constexpr int kPatches = C::kColumns / 2 / kValues;
  using Patch = float[kValues];

 public:
  NC_DEVICE DirectOutput(C::Storage& storage, const Args& args, const Seat<C>& seat)
      : storage_(storage), problem_(args.problem), seat_(seat) {}

  NC_DEVICE void write(const Sums<C>& sums) {
    storage_.terms_full.wait(terms_parity_);
    terms_parity_ ^= 1;
    const Tile tile = storage_.tile;
    const Affine channels[]{storage_.terms.channel.load(seat_.row(0, 0)),
                            storage_.terms.channel.load(seat_.row(0, 2))};
    hw::sync_warp();
    if (seat_.lane == 0) storage_.terms_empty.arrive();
    const uint32_t channel = tile.channel + seat_.row(0, 0);
    // Not unrolled, or the activations and output types would crowd the main loop out of the cache.
    NC_NO_UNROLL
    for (int index = 0; index < kPatches; ++index) {
      Patch patch;
      take<0>(sums, index, channels, patch);
      activate(problem_.activation, patch);
      const uint32_t token = tile.token + seat_.column(index * kValues);
      const int tokens = channel < problem_.n ? static_cast<int>(problem_.m - token) : 0;
      std::byte* to =
          problem_.out.at(tile.batch * problem_.m + token, uint64_t{channel} * size_of(problem_.out_dtype));
      if (problem_.out_dtype == DType::bf16) {
        store<DType::bf16>(patch, to, tokens);
      } else if (problem_.out_dtype == DType::fp16) {
        store<DType::fp16>(patch, to, tokens);
      } else {
        store<DType::fp32>(patch, to, tokens);
      }
    }
  }

  NC_DEVICE void drain() {}

 private:
  template <int First>
  NC_DEVICE void take(const Sums<C>& sums, int index, const Affine (&channels)[2], Patch& patch) const {
    if constexpr (First + 1 < kPatches) {
      if (index != First) return take<First + 1>(sums, index, channels, patch);
    }
    NC_UNROLL
    for (int i = 0; i < kValues; ++i)
      patch[i] = fmaf(sums[0][First * kValues + i], channels[i / 2 % 2].scale, channels[i / 2 % 2].shift);
  }

  template <DType T>
  NC_DEVICE void store(const Patch& patch, std::byte* to, int tokens) const {
    NC_UNROLL
    for (int i = 0; i < kValues / 2; ++i) {
      const int token = i / 2 * 8 + i % 2;
      const float low = patch[i / 2 * 4 + i % 2];
      const float high = patch[i / 2 * 4 + i % 2 + 2];
      if (token >= tokens) continue;
      if constexpr (T == DType::fp32) {
        device::store(to + token * problem_.out.row_bytes,
                      device::Words<2>{{formats::bits_of(low), formats::bits_of(high)}});
      } else {
        device::store(to + token * problem_.out.row_bytes, device::narrow_pair<T>(low, high));
      }
    }
  }

  C::Storage& storage_;
  const formats::LinearProblem& problem_;
  Seat<C> seat_;
  uint32_t terms_parity_ = 0;
};

}  // namespace narrowcast::kernels::sm90
