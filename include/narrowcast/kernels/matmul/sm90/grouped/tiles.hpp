// A grouped kernel's tiles. Each producer warp finds them for itself, and one passes them on to the
// consumers, with the scales and biases of their epilogues.
#pragma once

#include <cstdint>

#include "narrowcast/kernels/matmul/schedule/grouped_walk.hpp"
#include "narrowcast/kernels/matmul/sm90/pipeline.hpp"

namespace narrowcast::kernels::sm90 {

// The whole warp calls this. With settled segments it does not wait for the kernel before, so a body that
// reads the activations must.
template <class C, class Body>
NC_DEVICE void for_each_grouped_tile(const BlockShare<C>& work, Body body) {
  const Args& args = work.args;
  if (!args.problem.segments.settled) {
    hw::wait_for_previous_kernel();
  } else {
    hw::acquire_earlier_writes();
  }
  const GroupedWalk walk(args.problem, args.grouped);
  NC_NO_UNROLL
  for (uint32_t index = work.first_index; index < walk.count(); index += args.clusters) {
    const GroupedWalk::Found found = walk.at(index);
    if (found.tile.rows > 0) body(found);
  }
}

// Several of one array's floats, whose loads are all in flight until the first `get`.
template <int N>
class PendingFloats {
 public:
  template <class Index>
  NC_DEVICE PendingFloats(const problem::Array& array, bool wanted, float otherwise, Index index)
      : dtype_(array && wanted ? array.dtype : DType::fp32) {
    NC_UNROLL
    for (uint32_t& bits : bits_) bits = formats::bits_of(otherwise);
    if (!array || !wanted) return;
    if (dtype_ == DType::fp32) {
      load<uint32_t>(array, index);
    } else {
      load<uint16_t>(array, index);
    }
  }

  NC_DEVICE float get(int i) const {
    return dtype_ == DType::fp32 ? formats::float_of(bits_[i]) : device::widen_pair(dtype_, bits_[i]).low;
  }

 private:
  template <class T, class Index>
  NC_DEVICE void load(const problem::Array& array, Index index) {
    NC_UNROLL
    for (int i = 0; i < N; ++i) bits_[i] = device::load<T>(reinterpret_cast<const T*>(array.data) + index(i));
  }

  DType dtype_;
  uint32_t bits_[N];
};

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

  PendingFloats<kEach> scales_;
  PendingFloats<kEach> biases_;
  float global_scale_;
  float factor_;
};

// A tile with a short K lasts little longer than one load from memory, so the loads go out together.
template <class C>
NC_DEVICE void load_tile_scales(const Args& args, const Tile& tile, typename C::TileSlot& slot) {
  constexpr int kTokensEach = C::kTokens / 32;
  const problem::Operand& a = args.problem.a;
  const PendingChannels<C> halves[]{{args, tile, 0}, {args, tile, 1}};
  hw::wait_for_previous_kernel();
  const PendingFloats<kTokensEach> tokens(a.scale, !C::kWeightOnly && !C::kScaled, 1, [&](int i) {
    return a.scale_row(0, source_row(args.problem, tile, 32 * i + device::lane_index()));
  });
  halves[0].store(slot.scales.channel, 0);
  halves[1].store(slot.scales.channel, 1);
  NC_UNROLL
  for (int i = 0; i < kTokensEach; ++i)
    slot.scales.token.store(32 * i + device::lane_index(), {tokens.get(i), 0});
}

// One warp runs this.
template <class C>
NC_DEVICE void publish_tiles(typename C::Storage& storage, const BlockShare<C>& work) {
  PipelineState<C::kTileStages> state;
  const auto publish = [&](const Tile& tile, auto fill) {
    typename C::TileSlot& slot = storage.tiles[state.stage];
    storage.tiles_empty[state.stage].wait(state.parity ^ 1);
    if (device::lane_index() == 0) slot.tile = tile;
    fill(slot);
    storage.tiles_full[state.stage].arrive();
    state.advance();
  };
  for_each_grouped_tile(work, [&](const GroupedWalk::Found& found) {
    publish(found.tile, [&](C::TileSlot& slot) { load_tile_scales<C>(work.args, found.tile, slot); });
  });
  publish({}, [](C::TileSlot& /*slot*/) {});
}

}  // namespace narrowcast::kernels::sm90
