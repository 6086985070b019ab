// Tries each candidate scale on a group or a row, and keeps the one with the least weighted error.
#pragma once

#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/device/reduce.hpp"
#include "narrowcast/kernels/quantize/encoder.hpp"
#include "narrowcast/kernels/quantize/pack.hpp"
#include "narrowcast/kernels/quantize/position.hpp"
#include "narrowcast/kernels/quantize/scale.hpp"
#include "narrowcast/problem/search.hpp"

namespace narrowcast::kernels {

// A lane's packs of one block. Its running error is one of the contract's sums.
template <class R>
class SearchedPacks {
  static_assert(R::kWidth == problem::kErrorRun);

 public:
  NC_DEVICE SearchedPacks(const QuantizeArgs& args, Cell first, Bounds bounds)
      : args_(args),
        first_(first),
        bounds_(bounds),
        end_(args.blocks.kind == formats::BlockKind::token ? bounds.columns : first.column + 1) {}

  NC_DEVICE Extent extent() {
    Extent result;
    for_each([&] { result.include(pack_.extent(args_.rule.zero_point)); });
    return result;
  }

  NC_DEVICE float error(const BlockScale& scale, Extent extent) {
    const Encoder<R> encoder(args_, scale, extent);
    float sum = 0;
    for_each([&] {
      Chunk codes;
      device::decode(args_.rule.format, encoder.encode(pack_.values), codes.value);
      NC_UNROLL
      for (uint32_t i = 0; i < kChunk; ++i) {
        if (i < slot_.count) {
          sum += problem::weighted_error(pack_.values.value[i], codes.value[i], scale.zero_point,
                                         scale.divisor, weights_.value[i]);
        }
      }
    });
    return sum;
  }

  NC_DEVICE void store(const BlockScale& scale, Extent extent) {
    const Encoder<R> encoder(args_, scale, extent);
    for_each([&] { encoder.template store<1>(&pack_, &slot_); });
  }

 private:
  // A lone pack stays in the registers. Those of a long row are read again, from the cache.
  template <class Visit>
  NC_DEVICE void for_each(Visit visit) {
    NC_NO_UNROLL
    for (uint32_t column = first_.column; column < end_; column += problem::kErrorSums * kChunk) {
      if (column != slot_.column) load({first_.row, column});
      visit();
    }
  }

  NC_DEVICE void load(Cell cell) {
    const problem::Array& importance = args_.importance.values;
    slot_ = slot_at<R>(args_, cell, bounds_);
    pack_ = GeneralPack::load(args_.x, slot_);
    if (slot_.count == 0) return;
    weights_ = load_chunk(importance.at(args_.importance.index_of(cell, bounds_.columns)), importance.dtype,
                          slot_.count);
    NC_UNROLL
    for (float& weight : weights_.value) weight = problem::weight_or_nan(weight);
  }

  const QuantizeArgs& args_;
  Cell first_;
  Bounds bounds_;
  uint32_t end_;
  Slot slot_{nullptr, nullptr, 0, UINT32_MAX, 0};  // no pack has that column
  GeneralPack pack_{};
  Chunk weights_{};
};

// Up to kErrorSums neighbouring lanes share a block. Weights are searched once, so no kernel is tuned.
template <class R>
NC_KERNEL_OF(kSearchThreads, 1)
void quantize_searched(const QuantizeArgs args) {
  Cell cells[1];
  locate<R>(block_number(args.grid), args.slots_per_row, cells);
  const Bounds bounds = live_bounds(args);
  device::wait_for_inputs();
  const uint32_t lanes = 1U << args.lanes_log2;
  const float global_scale = device::load_global_scale(args.given_global_scale);
  SearchedPacks<R> packs(args, cells[0], bounds);
  const Extent extent = packs.extent().across_lanes(lanes, args.rule.zero_point);

  BlockScale best;
  float least = 0;
  NC_NO_UNROLL
  for (uint32_t i = 0; i < problem::candidate_count(args.rule.format); ++i) {
    const float factor = problem::candidate_factor(args.rule.format, i);
    const Extent tried{formats::magnitude_bits(formats::float_of(extent.above) * factor),
                       formats::magnitude_bits(formats::float_of(extent.below) * factor)};
    const BlockScale scale = dynamic_scale<R>(args, tried, global_scale);
    const float error = device::lanes_sum(packs.error(scale, extent), lanes);
    if (i == 0 || error < least) {
      best = scale;
      least = error;
    }
  }
  const bool leader = device::thread_index() % lanes == 0 && cells[0].row < bounds.rows;
  ScaleWriter(args, {cells[0].row, cells[0].column / kChunk >> args.lanes_log2}, leader).store(best);
  packs.store(best, extent);
  store_margins(args);
}

}  // namespace narrowcast::kernels
