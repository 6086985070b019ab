// Quantizes 16-bit values that lie column by column. A thread loads 8 rows by 8 columns, and transposes them
// in its registers.
//
// A team of 32 threads has 16 rows by 128 columns, so it reads and writes whole sectors. A block's teams lie
// along K where each row has one scale, and else one below another, where they make up a tile.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/kernels/quantize/encoder.hpp"
#include "narrowcast/kernels/quantize/partial_maxima.hpp"
#include "narrowcast/kernels/quantize/scale.hpp"

namespace narrowcast::kernels {

template <class R>
class TransposedSquare {
  static constexpr uint32_t kAcross = formats::kTileSize / kChunk;  // a team's threads along K
  static constexpr uint32_t kTeam = 2 * kAcross;
  using Column = device::Words<4>;  // a value for each of the thread's rows
  using Pack = HalfPack<R::kDType, kChunk>;

 public:
  NC_DEVICE explicit TransposedSquare(const QuantizeArgs& args)
      : args_(args), kind_(args.blocks.kind), bounds_(live_bounds(args)) {
    const auto [down, across] = args.slots_per_row.divide(block_number(args.grid));
    const uint32_t team = device::thread_index() / kTeam;
    first_ = {(by_row() ? down : down * teams() + team) * kTransposedRows + half() * kChunk,
              (by_row() ? team : across) * formats::kTileSize + device::thread_index() % kAcross * kChunk};
  }

  // The last round of a long row stays in the registers, and the others are read again.
  NC_DEVICE void run() {
    const uint32_t round = teams() * formats::kTileSize;
    device::wait_for_inputs();
    uint32_t start = 0;
    NC_NO_UNROLL
    for (;; start += round) {
      load(start);
      NC_UNROLL
      for (const Column& column : columns_) include(column);
      if (!by_row() || start + round >= bounds_.columns) break;
    }
    reduce();
    NC_NO_UNROLL
    for (;; load(start -= round)) {
      store(start);
      if (start == 0) break;
    }
  }

 private:
  NC_DEVICE bool by_row() const { return kind_ == formats::BlockKind::token; }
  static NC_DEVICE uint32_t teams() { return device::block_size() / kTeam; }
  static NC_DEVICE uint32_t half() { return device::thread_index() / kAcross % 2; }

  // With `num_rows` a thread's rows could be partly live, so no plan has it.
  NC_DEVICE void load(uint32_t start) {
    const Cell cell{first_.row, first_.column + start};
    const std::byte* from = args_.x.values.at(cell.column, uint64_t{cell.row} * 2);
    NC_UNROLL
    for (int i = 0; i < kChunk; ++i)
      columns_[i] = Pack::load_at(from + i * args_.x.values.row_bytes, bounds_.contain(cell)).words;
  }

  NC_DEVICE void include(const Column& column) {
    NC_UNROLL
    for (int i = 0; i < 4; ++i)
      maxima_.word[i] = device::max_magnitudes<R::kDType>(maxima_.word[i], column.word[i]);
  }

  NC_DEVICE void reduce_lanes(uint32_t lanes) {
    NC_NO_UNROLL
    for (uint32_t mask = 1; mask < lanes; mask *= 2) {
      Column other{};
      NC_UNROLL
      for (int i = 0; i < 4; ++i) other.word[i] = device::shuffle_xor(maxima_.word[i], mask);
      include(other);
    }
  }

  NC_DEVICE void include(Extent extent) {
    const float amax = formats::float_of(extent.above);
    const uint32_t pair = device::pack_halves<R::kDType>(amax, amax);
    include(Column{{pair, pair, pair, pair}});
  }

  // Leaves the amax of each row's block in `maxima_`.
  NC_DEVICE void reduce() {
    if (kind_ == formats::BlockKind::group) return reduce_lanes(1U << args_.lanes_log2);
    if (kind_ == formats::BlockKind::tile) include(Pack{maxima_}.extent(false).across_block(false));
    if (kind_ == formats::BlockKind::tensor && !args_.rule.is_static) include(extent_of_partials(args_));
    if (!by_row()) return;
    // NOLINTNEXTLINE(*-static-initializers): shared memory has none
    NC_SHARED device::Shared<uint32_t, 4 * kTransposedThreads / kAcross> of_teams;
    reduce_lanes(kAcross);
    const uint32_t thread = device::thread_index();
    NC_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      if (thread % kAcross == 0) of_teams.store(thread / kAcross * 4 + i, maxima_.word[i]);
    }
    device::barrier();
    NC_NO_UNROLL
    for (uint32_t team = thread % kAcross; team < teams(); team += kAcross) {
      Column other{};
      NC_UNROLL
      for (uint32_t i = 0; i < 4; ++i) other.word[i] = of_teams.load((2 * team + half()) * 4 + i);
      include(other);
    }
    reduce_lanes(kAcross);
  }

  // Registers can be indexed only by constants, so each turn takes the lowest two rows, and moves them to the
  // top.
  static NC_DEVICE void turn(Column& column) {
    column = {{column.word[1], column.word[2], column.word[3], column.word[0]}};
  }

  NC_DEVICE void store(uint32_t start) {
    if (!bounds_.contain({first_.row, first_.column + start})) return;
    NC_NO_UNROLL
    for (uint32_t row = first_.row; row < first_.row + kChunk; row += 2) {
      store_row<0>({row, first_.column + start});
      store_row<1>({row + 1, first_.column + start});
      NC_UNROLL
      for (Column& column : columns_) turn(column);
      turn(maxima_);
    }
  }

  // `Half` picks one of the lowest two rows.
  template <int Half>
  NC_DEVICE void store_row(Cell cell) const {
    const auto value_in = [](const Column& column) { return column.word[0] >> 16 * Half & 0xFFFF; };
    Pack pack;
    NC_UNROLL
    for (int i = 0; i < 4; ++i)
      pack.words.word[i] = value_in(columns_[2 * i]) | value_in(columns_[2 * i + 1]) << 16;
    const Extent extent{formats::bits_of(device::widen_pair(R::kDType, value_in(maxima_) & 0x7FFF).low)};
    const float global_scale = device::load_global_scale(args_.given_global_scale);
    const BlockScale scale = args_.rule.is_static ? static_scale(args_, {}, global_scale)
                                                  : dynamic_scale<R>(args_, extent, global_scale);
    const Slot slot = slot_at<R>(args_, cell, bounds_);
    if (args_.blocks.starts_block(cell)) ScaleWriter(args_, args_.blocks.scale_of(cell), true).store(scale);
    Encoder<R>(args_, scale, extent).template store<1>(&pack, &slot);
  }

  const QuantizeArgs& args_;
  formats::BlockKind kind_;
  Bounds bounds_;
  Cell first_;
  Column columns_[kChunk]{};
  Column maxima_{};
};

template <class R>
NC_KERNEL_OF(kTransposedThreads, 1)
void quantize_transposed(const QuantizeArgs arguments) {
  QuantizeArgs args = R::pin(arguments);
  args.x.num_rows = nullptr;
  TransposedSquare<R>(args).run();
  store_margins(args);
}

}  // namespace narrowcast::kernels
