// A block's work: its tiles, its steps of K in each, and its place in the cluster.
#pragma once

#include <cstdint>

#include "narrowcast/device/sm90/barrier.hpp"
#include "narrowcast/kernels/matmul/sm90/arguments.hpp"

namespace narrowcast::kernels::sm90 {

namespace hw = device::sm90;

// A persistent block takes every `clusters`-th tile, and the blocks of a pair each take half of it.
// A split-K block takes its share of a tile's steps.
template <class C>
struct BlockShare {
  const Args& args;
  uint32_t rank = hw::cluster_rank();
  uint32_t first_index = device::block_index() / args.cluster;
  uint32_t first_step = C::kSplitK ? args.steps * rank / args.cluster : 0;
  uint32_t end_step = C::kSplitK ? args.steps * (rank + 1) / args.cluster : args.steps;

  NC_DEVICE bool paired() const { return !C::kSplitK && !C::kGrouped && args.cluster == 2; }
};

// The same with the tiles of a dense product, of which a split-K block has one.
template <class C>
struct BlockWork : BlockShare<C> {
  using BlockShare<C>::args;
  using BlockShare<C>::rank;
  using BlockShare<C>::first_index;

  Tile first_tile = tile_at(first_index);

  NC_DEVICE Tile tile_at(uint32_t index) const {
    Tile tile = args.schedule.at(index);
    if constexpr (C::kSharesWeights) {
      // Where the second block has no rows, it writes the same bytes as the first.
      const uint32_t first = tile.rows > C::kTokens ? rank * C::kTokens : 0;
      tile.input_row += first;
      tile.output_row += first;
      tile.rows = formats::smaller<uint32_t>(tile.rows - first, C::kTokens);
    } else if constexpr (!C::kSplitK) {
      tile.channel += rank * (args.problem.gated ? C::kChannels / 2 : C::kChannels);
    }
    return tile;
  }

  template <class Body>
  NC_DEVICE void for_each_tile(Body body) const {
    if constexpr (C::kSplitK) {
      body(first_tile);
    } else {
      for (uint32_t index = first_index; index < args.schedule.count; index += args.clusters)
        body(tile_at(index));
    }
  }
};

}  // namespace narrowcast::kernels::sm90
