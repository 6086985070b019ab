// Dynamic scales for blocks that take a whole block of threads: long rows, and tiles.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/streaming.hpp"
#include "narrowcast/formats/scale_grid.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/kernels/quantize/encoder.hpp"
#include "narrowcast/kernels/quantize/pack.hpp"
#include "narrowcast/kernels/quantize/position.hpp"
#include "narrowcast/kernels/quantize/prologue.hpp"
#include "narrowcast/kernels/quantize/scale.hpp"

namespace narrowcast::kernels {

// A region is the elements of one scale. `element(i)` is its i-th, and lies past `end` if there is none.
struct RowRegion {
  Cell scale;
  Bounds end;

  NC_DEVICE RowRegion(const QuantizeArgs& args, uint64_t row)
      : scale{static_cast<uint32_t>(row), 0}, end{args.x.rows, args.x.columns} {}

  NC_DEVICE uint32_t size() const { return end.columns; }
  NC_DEVICE Cell element(uint32_t index) const { return {scale.row, index}; }
};

struct TileRegion {
  Cell scale;
  Bounds end;
  uint32_t first_row;

  NC_DEVICE TileRegion(const QuantizeArgs& args, uint64_t tile) {
    const auto [row, column] = args.slots_per_row.divide(tile);
    const auto rows = args.blocks.rows_of_tile(row);
    scale = {row, column};
    end = {rows.end, args.x.columns};
    first_row = rows.begin;
  }

  NC_DEVICE static uint32_t size() { return formats::kTileSize * formats::kTileSize; }

  NC_DEVICE Cell element(uint32_t index) const {
    return {first_row + index / formats::kTileSize,
            scale.column * formats::kTileSize + index % formats::kTileSize};
  }
};

// What is read for the last time should not push what will be read again out of the cache.
template <class R>
NC_DEVICE void load_round(const problem::Source& x, const Slot (&slots)[R::kPacks],
                          PackOf<R> (&packs)[R::kPacks], bool last_time) {
  constexpr Format kFormat = R::as(Family::rows).format;
  if constexpr (R::kInput == Input::aligned && size_of(R::kDType) == 2 && R::kWidth == kChunk) {
    // A kernel that encodes FP8 in software has no registers to spare.
    if (last_time && (!formats::is_fp8(kFormat) || (kFormat == Format::e4m3 && device::isa().ptx_fp8))) {
      NC_UNROLL
      for (int i = 0; i < R::kPacks; ++i)
        packs[i].words =
            slots[i].count == 0 ? device::Words<4>{} : device::load_for_last_time(slots[i].values);
      return;
    }
  }
  load_packs<R>(x, slots, packs);
}

// Each thread keeps some packs in registers. Whatever does not fit is read a second time, from cache.
//
// Encoding costs several times what measuring does, and a few long rows would leave most of the GPU idle. So
// with slices a region has a block for each pack: all measure the whole, and each encodes another pack.
template <class R, class Region, Family F>
NC_DEVICE void quantize_region(const QuantizeArgs& args) {
  constexpr uint32_t kSlices = F == Family::row_slices ? R::kPacks : 1;
  constexpr bool kRereads = R::as(F).rereads();
  const Region region(args, block_number(args.grid) / kSlices);
  const auto slice = static_cast<uint32_t>(block_number(args.grid) % kSlices);
  const uint32_t first = device::thread_index() * R::kWidth;
  const uint32_t step = device::block_size() * R::kWidth;
  Cell cells[R::kPacks];
  NC_UNROLL
  for (uint32_t i = 0; i < R::kPacks; ++i) cells[i] = region.element(first + (i + slice) % R::kPacks * step);
  const Bounds bounds{formats::smaller(live_bounds(args).rows, region.end.rows), region.end.columns};
  Slot slots[R::kPacks];
  prepare_slots<R>(args, cells, bounds, slots);
  const ScaleWriter writer(args, region.scale, first + slice == 0 && cells[0].row < bounds.rows);

  device::wait_for_inputs();
  PackOf<R> packs[R::kPacks];
  load_packs<R>(args.x, slots, packs);
  const float global_scale = device::load_global_scale(args.given_global_scale);

  const bool two_sided = args.rule.zero_point;
  Extent extent = extent_of(packs, two_sided);
  const uint32_t round = R::kPacks * step;
  const auto move_to = [&](uint32_t start) {
    NC_UNROLL
    for (uint32_t i = 0; i < R::kPacks; ++i)
      slots[i] = slot_at<R>(args, region.element(start + first + i * step), bounds);
  };
  // The last round stays in the registers, and the others are read again from the last to the first.
  uint32_t start = 0;
  NC_NO_UNROLL
  while (kRereads && start + round < region.size()) {
    move_to(start += round);
    load_round<R>(args.x, slots, packs, start + round >= region.size());
    extent.include(extent_of(packs, two_sided));
  }
  extent = extent.across_block(two_sided);

  const BlockScale scale = dynamic_scale<R>(args, extent, global_scale);
  writer.store(scale);
  const Encoder<R> encoder(args, scale, extent);
  NC_NO_UNROLL
  while (true) {
    if (kRereads) move_to(start);  // again, since keeping the slots would take too many registers
    encoder.template store<R::kPacks / kSlices, F == Family::tiles ? formats::kTileSize : 0>(packs, slots);
    if (!kRereads || start == 0) break;
    move_to(start -= round);
    load_round<R>(args.x, slots, packs, true);
  }
  store_margins(args);
}

template <class R>
NC_ROOMY_KERNEL void quantize_rows(const QuantizeArgs arguments) {
  quantize_region<R, RowRegion, Family::rows>(R::pin(arguments));
}

template <class R>
NC_ROOMY_KERNEL void quantize_row_slices(const QuantizeArgs arguments) {
  quantize_region<R, RowRegion, Family::row_slices>(R::pin(arguments));
}

template <class R>
NC_ROOMY_KERNEL void quantize_tiles(const QuantizeArgs arguments) {
  quantize_region<R, TileRegion, Family::tiles>(R::pin(arguments));
}

}  // namespace narrowcast::kernels
