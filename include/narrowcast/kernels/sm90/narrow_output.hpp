// A narrow kernel's output. Each block lays its sums out by token where its stages were. The blocks of a
// cluster then share the tile, and add each other's sums in the order of K.
#pragma once

#include <cstdint>

#include "narrowcast/kernels/sm90/main_loop.hpp"

namespace narrowcast::kernels::sm90 {

inline constexpr uint32_t kMaxCluster = 8;

template <class C>
NC_DEVICE void write_narrow(typename C::Storage& storage, const Schedule<C>& schedule, const Seat<C>& seat,
                            const Sums<C>& sums) {
  constexpr uint32_t kPitch = C::kChannels + 4;  // spreads a warp's stores over the banks
  static_assert(C::kTokens * kPitch * sizeof(float) <= sizeof(storage.stages));
  const uint32_t cluster = schedule.args.cluster;
  auto* laid_out = reinterpret_cast<float*>(storage.stages);

  hw::sync_first<C::kConsumers>();
  NC_UNROLL
  for (int chunk = 0; chunk < C::kChunks; ++chunk) {
    NC_UNROLL
    for (int i = 0; i < C::kColumns / 2; ++i)
      laid_out[seat.column(i) * kPitch + seat.row(chunk, i)] = sums[chunk][i];
  }
  if (cluster == 1) {
    hw::sync_first<C::kConsumers>();
  } else {
    hw::cluster_arrive();
    hw::cluster_wait();
  }

  const uint32_t thread = (seat.warp * cluster + schedule.rank) * 32 + seat.lane;
  write_tile<C::kShifted>(schedule.args.problem, schedule.first, storage.terms, thread, C::kConsumers * cluster,
                          [&](uint32_t token, uint32_t channel) {
                            const float* place = laid_out + token * kPitch + channel;
                            if (cluster == 1) return *reinterpret_cast<const Quad*>(place);
                            Quad parts[kMaxCluster]{};
                            NC_UNROLL
                            for (uint32_t rank = 0; rank < kMaxCluster; ++rank) {
                              if (rank < cluster) hw::load_from(rank, place, parts[rank].value);
                            }
                            NC_UNROLL
                            for (uint32_t rank = 1; rank < kMaxCluster; ++rank) parts[0] += parts[rank];
                            return parts[0];
                          });
  // No block may leave while another reads its memory.
  if (cluster == 1) return;
  hw::cluster_arrive_relaxed();
  hw::cluster_wait();
}

}  // namespace narrowcast::kernels::sm90
