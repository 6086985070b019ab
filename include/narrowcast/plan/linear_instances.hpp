// The tables of compiled matmul kernels.
#pragma once

#include <array>
#include <initializer_list>

#include "narrowcast/kernels/linear/arguments.hpp"
#include "narrowcast/kernels/sm90/arguments.hpp"
#include "narrowcast/plan/table.hpp"

namespace narrowcast::plan {

inline constexpr auto kPortableInstances = make_table<kernels::PortableInstance>([](auto add) {
  using kernels::Staged;
  for (const Staged staged : {Staged::int8, Staged::fp8, Staged::halves}) {
    add({staged, 16, 32});
    add({staged, 64, 128});
  }
});

inline constexpr auto kHopperInstances = make_table<kernels::sm90::Instance>([](auto add) {
  using kernels::sm90::Scaling;
  struct Tile {
    int tokens;
    int channels;
    int stages;
    int buffers = 0;
  };
  const auto tiles = [&add](Format format, Scaling scaling, std::initializer_list<Tile> list) {
    for (const auto& [tokens, channels, stages, buffers] : list)
      add({format, scaling, buffers == 0, tokens, channels, stages, buffers});
  };
  const std::initializer_list<Tile> narrow{
      {16, 64, 10}, {32, 64, 8}, {32, 128, 5}, {64, 64, 12}, {64, 128, 8}};
  const std::initializer_list<Tile> middling{{128, 32, 10, 1}, {128, 64, 8, 1}, {128, 128, 6, 1}};
  const std::initializer_list<Tile> few{{32, 64, 8}, {128, 128, 5, 2}};

  // Of two with the same tile that both suit a product, the first is taken.
  tiles(Format::e4m3, Scaling::none, {{256, 128, 4, 1}});
  tiles(Format::e4m3, Scaling::whole, {{256, 128, 3, 4}, {256, 112, 4, 2}, {128, 128, 6}});
  tiles(Format::e4m3, Scaling::whole, middling);
  tiles(Format::e4m3, Scaling::whole, narrow);
  tiles(Format::e4m3, Scaling::coarse, {{256, 128, 3, 2}});
  tiles(Format::e4m3, Scaling::coarse, middling);
  tiles(Format::e4m3, Scaling::fine, {{128, 128, 5, 2}});
  tiles(Format::e4m3, Scaling::fine, narrow);
  tiles(Format::int8, Scaling::none, {{256, 128, 4, 1}, {256, 112, 4, 2}, {128, 128, 6}});
  tiles(Format::int8, Scaling::none, middling);
  tiles(Format::int8, Scaling::none, narrow);
  tiles(Format::int8, Scaling::fine, few);
  tiles(Format::e5m2, Scaling::whole, few);
  tiles(Format::e5m2, Scaling::fine, few);

  using kernels::sm90::Decoding;
  for (const Decoding decoding :
       {Decoding::int4, Decoding::int8, Decoding::e4m3, Decoding::e2m1, Decoding::nvfp4, Decoding::hif8}) {
    const Format format = facts_of(decoding).format;
    // The stages that fit beside 4-bit codes, 8-bit codes, and HiFloat8's table.
    const int kind = format == Format::hif8 ? 2 : formats::code_bits(format) / 8;
    for (const DType values : {DType::bf16, DType::fp16}) {
      const auto tile = [&](int tokens, int channels, std::array<int, 3> stages) {
        add({format, Scaling::none, tokens < 256, tokens, channels, stages[kind], 0, decoding, values,
             128 / channels});
      };
      tile(16, 64, {5, 3, 3});
      tile(32, 64, {3, 3, 5});
      tile(32, 128, {5, 3, 3});
      tile(64, 128, {7, 6, 5});
      tile(128, 128, {4, 4, 3});
      tile(256, 128, {5, 5, 4});
    }
  }
});

}  // namespace narrowcast::plan
