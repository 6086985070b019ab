// A split-K kernel's epilogue. Each block lays its sums out by token in shared memory. The blocks of a
// cluster then share the tile, and add each other's sums in the order of K.
#pragma once

#include <cstdint>

#include "narrowcast/kernels/matmul/epilogue/store.hpp"
#include "narrowcast/kernels/matmul/sm90/consumer.hpp"

namespace narrowcast::kernels::sm90 {

// The floats from one token's sums to the next one's. Adding 4 spreads a warp's stores over the banks.
NC_INLINE constexpr uint32_t sum_pitch(uint32_t channels) { return channels + 4; }

// The sums of `Batch` tokens over the cluster's blocks and their slices, with eight loads in flight.
template <class C, int Batch, uint32_t Pitch>
NC_DEVICE void add_over_cluster(const float* column, const OutputFragment& fragment, uint32_t cluster,
                                Float4 (&sums)[Batch]) {
  constexpr int kRanks = Batch == 4 ? 2 : 4;
  NC_UNROLL
  for (Float4& sum : sums) sum = {};
  NC_NO_UNROLL
  for (uint32_t first = 0; first < cluster * C::kSlices; first += kRanks) {
    Float4 parts[kRanks * Batch]{};
    NC_UNROLL
    for (int i = 0; i < kRanks * Batch; ++i) {
      const uint32_t part = first + i / Batch;
      const uint32_t row = part % C::kSlices * C::kTokens + fragment.token(i % Batch);
      if (part / C::kSlices < cluster) hw::load_from(part / C::kSlices, column + row * Pitch, parts[i].value);
    }
    NC_UNROLL
    for (int i = 0; i < kRanks * Batch; ++i) sums[i % Batch] += parts[i];
  }
}

// `room` is where the sums are laid out.
template <class C, class Room, class Scales>
NC_DEVICE void split_k_epilogue(Room& room, const BlockShare<C>& work, const AccumulatorLayout<C>& layout,
                                const Tile& tile, Scales& scales, const Sums<C>& sums) {
  constexpr uint32_t kPitch = sum_pitch(C::kChannels);
  static_assert(C::kSlices * C::kTokens * kPitch * sizeof(float) <= sizeof(room));
  const uint32_t cluster = work.args.cluster;
  auto* laid_out = reinterpret_cast<float*>(&room);

  hw::sync_first<C::kConsumers>();
  NC_UNROLL
  for (int chunk = 0; chunk < C::kChunks; ++chunk) {
    NC_UNROLL
    for (int i = 0; i < C::kColumns / 2; ++i)
      laid_out[(layout.slice() * C::kTokens + layout.column(i)) * kPitch + layout.row(chunk, i)] =
          sums[chunk][i];
  }
  if (cluster == 1) {
    hw::sync_first<C::kConsumers>();
  } else {
    hw::cluster_arrive_after_shared_writes();
    hw::cluster_wait();
  }

  const uint32_t thread = (layout.warp * cluster + work.rank) * 32 + layout.lane;
  constexpr int kBatch = formats::larger(formats::smaller(C::kTokens / 16 / C::kSlices, 4), 1);
  const auto read = [&](const OutputFragment& fragment, uint32_t channel, Float4(&totals)[kBatch]) {
    if (cluster * C::kSlices > 1)
      return add_over_cluster<C, kBatch, kPitch>(laid_out + channel, fragment, cluster, totals);
    NC_UNROLL
    for (int i = 0; i < kBatch; ++i)
      totals[i] = *reinterpret_cast<const Float4*>(laid_out + fragment.token(i) * kPitch + channel);
  };
  write_tile<C::kAddsOffset, kBatch>(work.args.problem, tile, scales, thread, C::kConsumers * cluster, read);
  // No block may leave while another reads its memory.
  if (cluster == 1) return;
  hw::cluster_arrive_relaxed();
  hw::cluster_wait();
}

}  // namespace narrowcast::kernels::sm90
