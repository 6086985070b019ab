// The warp that loads the scales and biases of a grouped kernel's epilogues.
#pragma once

#include <cstdint>

#include "narrowcast/kernels/matmul/schedule/grouped_walk.hpp"
#include "narrowcast/kernels/matmul/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

// The scales and biases of half of a tile's channels, which all belong to one projection.
template <class C>
class PendingChannels {
  static constexpr int kEach = C::kChannels / 2 / 32;

 public:
  NC_DEVICE PendingChannels(const Args& args, const Tile& tile, uint32_t half)
      : PendingChannels(args, tile.weight,
                        WeightRow::of<C::kChannels>(args.problem.gated, tile, half * C::kChannels / 2)) {}

  template <class Channels>
  NC_DEVICE void store(Channels& channels, uint32_t half) const {
    NC_UNROLL
    for (int i = 0; i < kEach; ++i)
      channels.store((half * kEach + i) * 32 + device::lane_index(),
                     {scales_.get(i) * global_scale_ * factor_, biases_.get(i)});
  }

 private:
  NC_DEVICE PendingChannels(const Args& args, uint32_t expert, WeightRow first)
      : PendingChannels(args, args.problem.w[first.projection], expert, [&](int i) {
          return formats::smaller(first.row + 32 * i + device::lane_index(), args.problem.n - 1);
        }) {}

  // Scales that are not blockwise lie in one column.
  template <class Row>
  NC_DEVICE PendingChannels(const Args& args, const problem::Weight& w, uint32_t expert, Row row)
      : scales_(w.scale, C::left_to_epilogue(args).scales, 1,
                [&](int i) {
                  return C::kWeightOnly ? expert * w.panels.per_matrix * formats::kPanelRows + row(i)
                                        : w.scale_row(expert, row(i));
                }),
        biases_(w.bias_of(expert), true, 0, row),
        global_scale_(device::load_global_scale(w.global_scale_of(expert))),
        factor_(w.multiplier * C::left_to_epilogue(args).factor) {}

  device::PendingFloats<kEach> scales_;
  device::PendingFloats<kEach> biases_;
  float global_scale_;
  float factor_;
};

// A tile with a short K lasts little longer than one load from memory, so the loads go out together.
template <class C>
NC_DEVICE void load_tile_scales(const Args& args, const Tile& tile, typename C::TileScales& scales) {
  constexpr int kTokensEach = C::kTokens / 32;
  const problem::Operand& a = args.problem.a;
  const auto load_tokens = [&] {
    return device::PendingFloats<kTokensEach>(a.scale, C::kScalesTokens && !C::kScaled, 1, [&](int i) {
      return a.scale_row(0, source_row(args.problem, tile, 32 * i + device::lane_index()));
    });
  };
  const auto store_tokens = [&](const device::PendingFloats<kTokensEach>& tokens) {
    NC_UNROLL
    for (int i = 0; i < kTokensEach; ++i)
      scales.token.store(32 * i + device::lane_index(), {tokens.get(i), 0});
  };
  if constexpr (C::kWeightOnly && !C::kSplitK) {
    // It has too few registers for that.
    NC_NO_UNROLL
    for (uint32_t half = 0; half < 2; ++half)
      PendingChannels<C>(args, tile, half).store(scales.channel, half);
    if constexpr (C::kScalesTokens) store_tokens(load_tokens());
  } else {
    const PendingChannels<C> halves[]{{args, tile, 0}, {args, tile, 1}};
    const auto tokens = load_tokens();
    halves[0].store(scales.channel, 0);
    halves[1].store(scales.channel, 1);
    store_tokens(tokens);
  }
}

template <class C>
NC_DEVICE void load_grouped_epilogues(typename C::Storage& storage, const Args& args) {
  uint32_t sent = 0;
  storage.found.receive([&](const Tile& tile, uint32_t /*rows*/, auto& /*nothing*/) {
    storage.ready.send(sent, tile, [&](C::TileScales& scales) { load_tile_scales<C>(args, tile, scales); });
  });
  storage.ready.send(sent, {});
}

}  // namespace narrowcast::kernels::sm90
