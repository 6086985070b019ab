// The table of compiled sm90 kernels. Each has as many stages as fit its share of shared memory.
#pragma once

#include <initializer_list>

#include "narrowcast/kernels/matmul/sm90/arguments.hpp"
#include "narrowcast/plan/table.hpp"

namespace narrowcast::matmul::sm90 {

using kernels::Decoding;
using kernels::sm90::Instance;
using kernels::sm90::Promotion;

// Of two with the same tile that both suit a product, the first is taken.
template <class Add>
constexpr void for_each_8_bit_instance(Add add) {
  using Tiles = std::initializer_list<Instance>;
  const auto add_tiles = [&add](Format format, Promotion promotion, Tiles tiles) {
    for (Instance instance : tiles) {
      instance.format = format;
      instance.promotion = promotion;
      add(instance);
    }
  };
  const Tiles decode{{.split_k = true, .tokens = 16, .channels = 64, .stages = 10},
                     {.split_k = true, .tokens = 32, .channels = 64, .stages = 8},
                     {.split_k = true, .tokens = 32, .channels = 128, .stages = 5},
                     {.split_k = true, .tokens = 64, .channels = 64, .stages = 12},
                     {.split_k = true, .tokens = 64, .channels = 128, .stages = 8}};
  const Tiles medium{{.tokens = 128, .channels = 32, .stages = 10, .store_buffers = 1},
                     {.tokens = 128, .channels = 64, .stages = 8, .store_buffers = 1},
                     {.tokens = 128, .channels = 128, .stages = 6, .store_buffers = 1}};
  const Tiles one_of_each{{.split_k = true, .tokens = 32, .channels = 64, .stages = 8},
                          {.tokens = 128, .channels = 128, .stages = 5, .store_buffers = 2}};
  const Instance largest_unpromoted{.tokens = 256, .channels = 128, .stages = 4, .store_buffers = 1};
  const Instance with_112_channels{.tokens = 256, .channels = 112, .stages = 4, .store_buffers = 2};
  const Instance largest_split_k{.split_k = true, .tokens = 128, .channels = 128, .stages = 6};

  add_tiles(Format::e4m3, Promotion::none, {largest_unpromoted});
  add_tiles(Format::e4m3, Promotion::unscaled,
            {{.tokens = 256, .channels = 128, .stages = 3, .store_buffers = 4},
             with_112_channels,
             largest_split_k});
  add_tiles(Format::e4m3, Promotion::unscaled, medium);
  add_tiles(Format::e4m3, Promotion::unscaled, decode);
  add_tiles(Format::e4m3, Promotion::tile_scaled,
            {{.tokens = 256, .channels = 128, .stages = 3, .store_buffers = 2}});
  add_tiles(Format::e4m3, Promotion::tile_scaled, medium);
  add_tiles(Format::e4m3, Promotion::channel_scaled,
            {{.tokens = 128, .channels = 128, .stages = 5, .store_buffers = 2}});
  add_tiles(Format::e4m3, Promotion::channel_scaled, decode);
  add_tiles(Format::int8, Promotion::none, {largest_unpromoted, with_112_channels, largest_split_k});
  add_tiles(Format::int8, Promotion::none, medium);
  add_tiles(Format::int8, Promotion::none, decode);
  add_tiles(Format::int8, Promotion::channel_scaled, one_of_each);
  add_tiles(Format::e5m2, Promotion::unscaled, one_of_each);
  add_tiles(Format::e5m2, Promotion::channel_scaled, one_of_each);
}

template <class Add>
constexpr void for_each_weight_only_instance(Add add) {
  // Fewer stages fit with one-byte codes, and fewer again beside HiFloat8's table.
  struct Stages {
    int four_bits;
    int eight_bits;
    int hif8;
  };
  struct Tile {
    int tokens;
    int channels;
    Stages stages;
  };
  constexpr Tile kTiles[]{
      {.tokens = 16, .channels = 64, .stages = {.four_bits = 5, .eight_bits = 3, .hif8 = 3}},
      {.tokens = 32, .channels = 64, .stages = {.four_bits = 3, .eight_bits = 3, .hif8 = 5}},
      {.tokens = 32, .channels = 128, .stages = {.four_bits = 5, .eight_bits = 3, .hif8 = 3}},
      {.tokens = 64, .channels = 128, .stages = {.four_bits = 7, .eight_bits = 6, .hif8 = 5}},
      {.tokens = 128, .channels = 128, .stages = {.four_bits = 4, .eight_bits = 4, .hif8 = 3}},
      {.tokens = 256, .channels = 128, .stages = {.four_bits = 5, .eight_bits = 5, .hif8 = 4}}};
  for (const Decoding decoding : kernels::kDecodings) {
    const Format format = facts_of(decoding).format;
    const auto by_bits = formats::is_packed(format) ? &Stages::four_bits : &Stages::eight_bits;
    for (const DType values : {DType::bf16, DType::fp16}) {
      for (const Tile& tile : kTiles) {
        add(Instance{.format = format,
                     .split_k = tile.tokens < 256,
                     .tokens = tile.tokens,
                     .channels = tile.channels,
                     .stages = format == Format::hif8 ? tile.stages.hif8 : tile.stages.*by_bits,
                     .decoding = decoding,
                     .values = values,
                     .k_slices = 128 / tile.channels});
      }
    }
  }
}

template <class Add>
constexpr void for_each_grouped_instance(Add add) {
  const auto add_both = [&add](Instance instance, int split_k_stages, int persistent_stages) {
    instance.grouped = true;
    for (const bool split_k : {true, false}) {
      instance.split_k = split_k;
      instance.tokens = split_k ? 32 : 128;
      instance.channels = split_k ? 128 : 256;
      instance.stages = split_k ? split_k_stages : persistent_stages;
      add(instance);
    }
  };
  add({.promotion = Promotion::none, .tokens = 128, .channels = 256, .stages = 4, .grouped = true});
  add_both({.promotion = Promotion::unscaled}, 4, 4);
  add_both({.promotion = Promotion::tile_scaled}, 4, 4);
  add_both({.format = Format::int8}, 4, 4);
  for (const Decoding decoding : kernels::kDecodings) {
    const Format format = facts_of(decoding).format;
    const bool four_bits = formats::is_packed(format);
    if (decoding == Decoding::hif8) continue;
    for (const DType values : {DType::bf16, DType::fp16}) {
      add_both({.format = format, .decoding = decoding, .values = values}, four_bits ? 5 : 3,
               four_bits ? 7 : 5);
    }
  }
}

inline constexpr auto kInstances = plan::make_table<Instance>([](auto add) {
  for_each_8_bit_instance(add);
  for_each_weight_only_instance(add);
  for_each_grouped_instance(add);
});

// instantiate.cpp defines this.
const void* weight_sums_kernel();

}  // namespace narrowcast::matmul::sm90
