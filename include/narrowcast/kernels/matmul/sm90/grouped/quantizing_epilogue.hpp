// The epilogue of a grouped kernel with block scales. With a gate, a warp's rows of the tile are whole groups
// of 128 values, so it can also quantize them, to the bytes that the quantizer would make of its output.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/kernels/matmul/sm90/tma_epilogue.hpp"
#include "narrowcast/kernels/quantize/encoder.hpp"
#include "narrowcast/kernels/quantize/recipe.hpp"

namespace narrowcast::kernels::sm90 {

template <class C>
class QuantizingEpilogue : public TmaEpilogue<C> {
  using Base = TmaEpilogue<C>;
  using Base::args_;
  using Base::layout_;
  using Recipe = kernels::Recipe<16, 1, DType::bf16>;
  using Pack = HalfPack<DType::bf16, 16>;  // a lane's part of one row of a subtile
  struct Rows {
    Pack row[2];
  };

 public:
  using Base::Base;

  template <class Scales>
  NC_DEVICE void write(const Tile& tile, Scales& scales, const Sums<C>& sums) {
    if (args_.problem.requantized.scales == nullptr) return Base::write(tile, scales, sums);
    // The first subtile waits in the buffer, since there are no registers for it.
    auto* parked = reinterpret_cast<device::Words<4>*>(this->free_buffer()) + layout_.lane;
    Rows rows[2]{};
    NC_NO_UNROLL
    for (int index = 0; index < 2; ++index) {
      typename Base::Subtile subtile;
      this->finish(index, scales, sums, subtile);
      rows[1] = rounded(subtile);
      NC_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (index == 0) parked[32 * i] = quarter(rows[1], i);
      }
    }
    NC_UNROLL
    for (int i = 0; i < 4; ++i) set_quarter(rows[0], i, parked[32 * i]);
    if (tile.channel + 64 >= args_.problem.n) rows[1] = {};

    const auto [clipped_row, row] = output_origin(tile, layout_.warp_row(0));
    this->send({tile.channel, clipped_row, row}, [&](std::byte* to) {
      NC_UNROLL
      for (int i = 0; i < 2; ++i) quantize(tile, {rows[0].row[i], rows[1].row[i]}, this->row_of(2 * i), to);
    });
  }

 private:
  static NC_DEVICE Rows rounded(const Base::Subtile& subtile) {
    Rows rows;
    NC_UNROLL
    for (int i = 0; i < 16; ++i)
      rows.row[i % 2].words.word[i / 2] =
          device::pack_halves<DType::bf16>(subtile[2 * i], subtile[2 * i + 1]);
    return rows;
  }

  static NC_DEVICE device::Words<4> quarter(const Rows& rows, int i) {
    const uint32_t* words = rows.row[i / 2].words.word + i % 2 * 4;
    return {{words[0], words[1], words[2], words[3]}};
  }

  static NC_DEVICE void set_quarter(Rows& rows, int i, const device::Words<4>& words) {
    NC_UNROLL
    for (int j = 0; j < 4; ++j) rows.row[i / 2].words.word[i % 2 * 4 + j] = words.word[j];
  }

  // Four neighbouring lanes share `row`, which counts from the warp's first.
  NC_DEVICE void quantize(const Tile& tile, const Pack (&packs)[2], uint32_t row, std::byte* to) const {
    const problem::Requantized& out = args_.problem.requantized;
    const QuantizeArgs args = Recipe::pin(QuantizeArgs{.rule = args_.scale_rule});
    Extent extent = packs[0].extent(false);
    extent.include(packs[1].extent(false));
    extent = extent.across_lanes(4, false);
    const BlockScale scale = dynamic_scale<Recipe>(args, extent, 1);
    const uint32_t token = layout_.warp_row(0) + row;
    if (layout_.lane % 4 == 0 && token < tile.rows) {
      const uint32_t groups = args_.grouped.across.value();
      device::store(out.scales + uint64_t{tile.output_row + token} * groups + tile.channel / 128, scale.bits);
    }
    const Encoder<Recipe> encoder(args, scale, extent);
    NC_UNROLL
    for (int chunk = 0; chunk < 4; ++chunk) {
      const uint64_t codes = encoder.encode(packs[chunk / 2].chunk(chunk % 2));
      NC_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        *reinterpret_cast<uint16_t*>(
            to + Base::template swizzled<128>(row, layout_.column(16 * chunk + 4 * pair))) =
            static_cast<uint16_t>(codes >> 16 * pair);
      }
    }
  }
};

}  // namespace narrowcast::kernels::sm90
