// RMSNorm, and then any scale that is static or lies within a row. A block of threads takes a row, or else a
// few lanes take a short one.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/reduce.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/kernels/quantize/encoder.hpp"
#include "narrowcast/kernels/quantize/prologue.hpp"
#include "narrowcast/kernels/quantize/scale.hpp"

namespace narrowcast::kernels {

// y is (x × weight) × the row's factor. Rounding keeps order, so y's extent follows from that of x × weight,
// and one barrier serves both reductions.
//
// The order of the sum depends on the block's size alone, which the plan takes from the row's length alone.
template <class R, bool Short = false>
class NormalizedRow {
 public:
  NC_DEVICE NormalizedRow(const QuantizeArgs& args, uint32_t row)
      : args_(args), x_(args.x), row_(row), bounds_(live_bounds(args)) {}

  // A few rows would leave most of the GPU idle, so each may have several blocks. All of them measure the
  // row, and each encodes one slice of it.
  NC_DEVICE void run(uint32_t slice, uint32_t slices) {
    const uint32_t first = device::thread_index() * kChunk;
    const uint32_t step = device::block_size() * kChunk;
    Cell cells[R::kPacks];
    NC_UNROLL
    for (uint32_t i = 0; i < R::kPacks; ++i) cells[i] = {row_, first + i * step};
    Slot slots[R::kPacks];
    prepare_slots<R>(args_, cells, bounds_, slots);
    // Only the general kernel reads a second time. Whole waves take each round, since groups shuffle.
    const auto for_the_rest = [&](auto visit) {
      NC_NO_UNROLL
      for (uint32_t column = R::kPacks * step; R::kGeneral && column < x_.columns; column += step)
        visit(slot_at<R>(args_, {row_, first + column}, bounds_));
    };

    NC_SHARED device::BlockSum::Totals totals;  // NOLINT(*-static-initializers): shared memory has none
    const device::BlockSum sum(totals);
    const ScaleWriter writer(args_, row_scale(), row_scale().row == row_ && first == 0 && !grouped());
    const bool encodes = (device::thread_index() / kSliceThreads & (slices - 1)) == slice;

    device::wait_for_inputs(device::Next::after_wait);
    Chunk weighted[R::kPacks];
    measure(slots, weighted);
    for_the_rest([&](const Slot& slot) {
      const Slot one[]{slot};
      Chunk unused[1];
      measure(one, unused);
    });
    global_scale_ = device::load_global_scale(args_.given_global_scale);
    reduce(sum);
    if (!encodes) return;

    encode(slots, weighted, writer);
    for_the_rest([&](const Slot& slot) {
      const Slot one[]{slot};
      Chunk again[1];
      load_weights(one, again);
      weigh(load_values<R>(x_.adds_residual ? residual_at(slot) : slot.values, x_.dtype, slot.count).chunk(0),
            again[0]);
      encode(one, again, writer);
    });
    store_margins(args_);
  }

  // A lane has two neighbouring packs, which keeps the order in which `run` adds a row of up to 256.
  NC_DEVICE void run_short(uint32_t lane) {
    const Cell cells[]{{row_, 2 * lane * kChunk}, {row_, (2 * lane + 1) * kChunk}};
    Slot slots[2];
    prepare_slots<R>(args_, cells, bounds_, slots);
    const bool tensor = args_.rule.is_static;
    const uint32_t lanes = 1U << args_.lanes_log2;
    const Cell cell = tensor ? Cell{} : Cell{row_, lane >> args_.lanes_log2};
    const ScaleWriter writer(args_, cell,
                             tensor ? row_ + lane == 0 : slots[0].count != 0 && lane % lanes == 0);

    device::wait_for_inputs();
    Chunk weighted[2];
    measure(slots, weighted);
    set_factor(device::lanes_sum(squares_, args_.slots_per_row.value()));
    const PackOf<R> packs[]{finish_prologue<R>(x_, slots[0], normalized(weighted[0])),
                            finish_prologue<R>(x_, slots[1], normalized(weighted[1]))};
    const Extent extent = extent_of(packs, false).across_lanes(lanes, false);
    const BlockScale scale = tensor ? static_scale(args_, cell, 1) : dynamic_scale<R>(args_, extent, 1);
    writer.store(scale);
    Encoder<R>(args_, scale, extent).template store<2>(packs, slots);
  }

 private:
  // Whether extents are taken of y itself.
  NC_DEVICE bool grouped() const {
    if (Short) return true;
    return R::kGeneral ? args_.blocks.log2_block_columns != 31 : R::kGroup != 0;
  }

  NC_DEVICE bool by_tensor() const {
    return R::kGeneral ? args_.blocks.kind == formats::BlockKind::tensor : args_.rule.is_static;
  }

  NC_DEVICE Cell row_scale() const { return {by_tensor() ? 0 : row_, 0}; }

  NC_DEVICE std::byte* residual_at(const Slot& slot) const {
    return x_.residual.at(slot.row, uint64_t{slot.column} * size_of(x_.dtype));
  }

  template <int N>
  NC_DEVICE void load_weights(const Slot (&slots)[N], Chunk (&weights)[N]) const {
    if (R::kDType == DType::fp32 || (!R::kGeneral && x_.weight.dtype == DType::fp32)) {
      NC_UNROLL
      for (int i = 0; i < N; ++i) {
        const std::byte* from = x_.weight.data + uint64_t{slots[i].column} * 4;
        weights[i] = R::kRagged ? load_chunk(from, DType::fp32, slots[i].count)
                                : load_aligned_floats(from, slots[i].count);
      }
    } else {
      const problem::Array weight{x_.weight.data, R::kGeneral ? x_.weight.dtype : R::kDType};
      PackOf<R> packs[N];
      NC_UNROLL
      for (int i = 0; i < N; ++i)
        packs[i] = load_values<R>(weight.at(slots[i].column), weight.dtype, slots[i].count);
      NC_UNROLL
      for (int i = 0; i < N; ++i) weights[i] = packs[i].chunk(0);
    }
  }

  NC_DEVICE void weigh(const Chunk& values, Chunk& weights) const {
    NC_UNROLL
    for (int i = 0; i < kChunk; ++i)
      weights.value[i] =
          values.value[i] * (R::kUsualNorm ? weights.value[i] : weights.value[i] + x_.weight_offset);
  }

  // Adds to the residual, the sum of squares and the extent.
  template <int N>
  NC_DEVICE void measure(const Slot (&slots)[N], Chunk (&weighted)[N]) {
    PackOf<R> packs[N];
    PackOf<R> residuals[N]{};
    NC_UNROLL
    for (int i = 0; i < N; ++i) packs[i] = load_values<R>(slots[i].values, x_.dtype, slots[i].count);
    NC_UNROLL
    for (int i = 0; i < N && x_.adds_residual; ++i)
      residuals[i] = load_values<R>(residual_at(slots[i]), x_.dtype, slots[i].count);
    // With fp32, the registers do not hold all three.
    constexpr bool kWeightsLast = R::kDType == DType::fp32;
    if (!kWeightsLast) load_weights(slots, weighted);
    NC_UNROLL
    for (int i = 0; i < N && x_.adds_residual; ++i) {
      Chunk sum = packs[i].chunk(0);
      NC_UNROLL
      for (int j = 0; j < kChunk; ++j) sum.value[j] += residuals[i].chunk(0).value[j];
      packs[i] = round_and_store<R>(sum, x_.dtype, residual_at(slots[i]), slots[i].count);
    }
    if (kWeightsLast) load_weights(slots, weighted);
    NC_UNROLL
    for (int i = 0; i < N; ++i) {
      const Chunk values = packs[i].chunk(0);
      float squares = 0;
      NC_UNROLL
      for (const float value : values.value) squares = fmaf(value, value, squares);
      squares_ += squares;
      weigh(values, weighted[i]);
      if (!grouped()) extent_.include(GeneralPack{weighted[i]}.extent(args_.rule.zero_point));
    }
  }

  NC_DEVICE void reduce(const device::BlockSum& sum) {
    sum.add(squares_);
    if (grouped()) {
      device::barrier();
    } else {
      extent_ = extent_.across_block(args_.rule.zero_point);
    }
    set_factor(sum.total());
  }

  NC_DEVICE void set_factor(float squares) {
    factor_ = device::rough_rsqrt(fmaf(squares, x_.columns_reciprocal, x_.eps));
  }

  NC_DEVICE Chunk normalized(Chunk weighted) const {
    NC_UNROLL
    for (float& value : weighted.value) value *= factor_;
    return weighted;
  }

  NC_DEVICE Extent row_extent() const {
    const Chunk ends{{formats::float_of(extent_.above), formats::float_of(extent_.below)}};
    const Chunk y = round_and_store<R>(normalized(ends), x_.dtype, nullptr, 0).chunk(0);
    return {formats::magnitude_bits(y.value[0]),
            args_.rule.zero_point ? formats::magnitude_bits(y.value[1]) : 0};
  }

  template <int N>
  NC_DEVICE void encode(const Slot (&slots)[N], const Chunk (&weighted)[N], const ScaleWriter& writer) const {
    PackOf<R> packs[N];
    NC_UNROLL
    for (int i = 0; i < N; ++i) packs[i] = finish_prologue<R>(x_, slots[i], normalized(weighted[i]));
    if (!grouped()) {
      // A per-tensor scale is written even if no row is live.
      if (!by_tensor() && row_ >= bounds_.rows) return;
      const Extent extent = row_extent();
      const BlockScale scale = args_.rule.is_static ? static_scale(args_, row_scale(), global_scale_)
                                                    : dynamic_scale<R>(args_, extent, global_scale_);
      writer.store(scale);
      return Encoder<R>(args_, scale, extent).template store<N>(packs, slots);
    }
    NC_UNROLL
    for (int i = 0; i < N; ++i) {
      const uint32_t lanes = 1U << args_.lanes_log2;
      const Cell cell = R::kGeneral ? args_.blocks.scale_of({row_, slots[i].column})
                                    : Cell{row_, slots[i].column / kChunk >> args_.lanes_log2};
      const Extent extent = packs[i].extent(args_.rule.zero_point).across_lanes(lanes, args_.rule.zero_point);
      // Ragged codes are stored by the whole wave.
      const bool live = slots[i].count != 0;
      if (!live && R::kInput != Input::ragged) continue;
      const BlockScale scale = R::kGeneral && args_.rule.is_static
                                   ? static_scale(args_, cell, global_scale_)
                                   : dynamic_scale<R>(args_, extent, global_scale_);
      ScaleWriter(args_, cell,
                  R::kGeneral ? args_.blocks.starts_block({row_, slots[i].column})
                              : live && device::thread_index() % lanes == 0)
          .store(scale);
      Encoder<R>(args_, scale, extent).template store<1>(packs + i, slots + i);
    }
  }

  const QuantizeArgs& args_;
  const problem::Source& x_;
  uint32_t row_;
  Bounds bounds_;
  float squares_ = 0;
  Extent extent_;
  float factor_ = 1;
  float global_scale_ = 1;
};

// These two kernels wait for memory, so they take the fewest registers at which they do not spill.
constexpr int norm_registers(Input input, int group) {
  if (input == Input::norm && group == 0) return 40;
  return input == Input::by_fours && group == 0 ? 56 : 64;
}

template <class R>
NC_KERNEL_WITHIN(norm_registers(R::kInput, R::kGroup))
void quantize_normalized(const QuantizeArgs arguments) {
  const QuantizeArgs args = R::pin(arguments);
  const uint32_t log2_slices = R::kInput == Input::norm ? args.log2_slices : 0;
  const uint32_t slices = 1U << log2_slices;
  const auto block = static_cast<uint32_t>(block_number(args.grid));
  NormalizedRow<R>(args, block >> log2_slices).run(block & (slices - 1), slices);
}

template <class R>
NC_ROOMY_KERNEL void quantize_short_normalized(const QuantizeArgs arguments) {
  const QuantizeArgs args = R::pin(arguments);
  const auto [row, lane] =
      args.slots_per_row.divide(block_number(args.grid) * device::block_size() + device::thread_index());
  NormalizedRow<R, true>(args, row).run_short(lane);
}

}  // namespace narrowcast::kernels
