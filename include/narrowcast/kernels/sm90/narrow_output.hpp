// A narrow kernel's output. Each block lays its sums out by token where its stages were. The blocks of a
// cluster then share the tile, and add each other's sums in the order of K.
#pragma once

#include <cstdint>

#include "narrowcast/kernels/linear/epilogue.hpp"
#include "narrowcast/kernels/sm90/consumer.hpp"

namespace narrowcast::kernels::sm90 {

// The sums of `Batch` tokens over the cluster's blocks and their slices, with eight loads in flight.
template <class C, int Batch, uint32_t Pitch>
NC_DEVICE void add_over_cluster(const float* column, const Strip& strip, uint32_t cluster,
                                Quad (&sums)[Batch]) {
  constexpr int kRanks = Batch == 4 ? 2 : 4;
  NC_UNROLL
  for (Quad& sum : sums) sum = {};
  NC_NO_UNROLL
  for (uint32_t first = 0; first < cluster * C::kSlices; first += kRanks) {
    Quad parts[kRanks * Batch]{};
    NC_UNROLL
    for (int i = 0; i < kRanks * Batch; ++i) {
      const uint32_t part = first + i / Batch;
      const uint32_t row = part % C::kSlices * C::kTokens + strip.token(i % Batch);
      if (part / C::kSlices < cluster) hw::load_from(part / C::kSlices, column + row * Pitch, parts[i].value);
    }
    NC_UNROLL
    for (int i = 0; i < kRanks * Batch; ++i) sums[i % Batch] += parts[i];
  }
}

template <class C>
NC_DEVICE void write_narrow(typename C::Storage& storage, const Schedule<C>& schedule, const Seat<C>& seat,
                            const Sums<C>& sums) {
  constexpr uint32_t kPitch = C::kChannels + 4;  // spreads a warp's stores over the banks
  static_assert(C::kSlices * C::kTokens * kPitch * sizeof(float) <= sizeof(storage.stages));
  const uint32_t cluster = schedule.args.cluster;
  auto* laid_out = reinterpret_cast<float*>(storage.stages);

  hw::sync_first<C::kConsumers>();
  NC_UNROLL
  for (int chunk = 0; chunk < C::kChunks; ++chunk) {
    NC_UNROLL
    for (int i = 0; i < C::kColumns / 2; ++i)
      laid_out[(seat.slice() * C::kTokens + seat.column(i)) * kPitch + seat.row(chunk, i)] = sums[chunk][i];
  }
  if (cluster == 1) {
    hw::sync_first<C::kConsumers>();
  } else {
    hw::cluster_arrive_after_shared_writes();
    hw::cluster_wait();
  }

  const uint32_t thread = (seat.warp * cluster + schedule.rank) * 32 + seat.lane;
  constexpr int kBatch = formats::larger(formats::smaller(C::kTokens / 16 / C::kSlices, 4), 1);
  const auto read = [&](const Strip& strip, uint32_t channel, Quad(&quads)[kBatch]) {
    if (cluster * C::kSlices > 1)
      return add_over_cluster<C, kBatch, kPitch>(laid_out + channel, strip, cluster, quads);
    NC_UNROLL
    for (int i = 0; i < kBatch; ++i)
      quads[i] = *reinterpret_cast<const Quad*>(laid_out + strip.token(i) * kPitch + channel);
  };
  write_tile<C::kShifted, kBatch>(schedule.args.problem, schedule.first, storage.terms, thread,
                                  C::kConsumers * cluster, read);
  // No block may leave while another reads its memory.
  if (cluster == 1) return;
  hw::cluster_arrive_relaxed();
  hw::cluster_wait();
}

}  // namespace narrowcast::kernels::sm90
