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
  const std::initializer_list<Tile> wide{{256, 128, 3, 4}, {256, 128, 4, 1}, {256, 112, 4, 2}, {128, 128, 5, 2}};
  const std::initializer_list<Tile> narrow{{16, 64, 10}, {16, 64, 6}, {32, 64, 8}, {64, 64, 6}, {128, 64, 4}, {16, 128, 5},
                                           {32, 128, 5}, {64, 128, 4}, {128, 128, 6}, {64, 64, 12}};
  tiles(Format::e4m3, Scaling::whole, wide);
  tiles(Format::e4m3, Scaling::whole, narrow);
  tiles(Format::e4m3, Scaling::coarse, {{256, 128, 3, 4}, {256, 128, 4, 1}, {256, 112, 4, 1}, {128, 128, 5, 2}});
  tiles(Format::e4m3, Scaling::fine, {{256, 128, 4, 1}});
  tiles(Format::e4m3, Scaling::fine, {{16, 64, 10}, {32, 64, 8}, {64, 64, 6}, {128, 64, 4}, {16, 128, 5},
                                           {32, 128, 5}, {64, 128, 4}, {128, 128, 6}});
  tiles(Format::e4m3, Scaling::none, {{256, 128, 3, 4}});
  tiles(Format::int8, Scaling::none, wide);
  tiles(Format::int8, Scaling::none, {{16, 64, 10}, {32, 64, 8}, {64, 64, 6}, {128, 64, 4}, {128, 128, 6}});
  tiles(Format::int8, Scaling::fine, {{128, 128, 5, 2}, {32, 64, 8}});
  tiles(Format::e5m2, Scaling::whole, {{256, 128, 3, 4}, {32, 64, 8}});
  tiles(Format::e5m2, Scaling::fine, {{128, 128, 5, 2}, {32, 64, 8}});
});

}  // namespace narrowcast::plan
