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
  const Tiles medium{{.tokens = 64, .channels = 64, .stages = 12, .store_buffers = 1},
                     {.tokens = 128, .channels = 32, .stages = 10, .store_buffers = 1},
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
  // Fewer stages fit with one-byte codes, and fewer again beside a table.
  struct Stages {
    int four_bits;
    int eight_bits;
    int table;
  };
  struct Tile {
    bool split_k;
    int tokens;
    int channels;
    int k_slices;
    Stages stages;
    bool for_rare_formats;
  };
  // The third is for batch-invariant products, which cannot slice K.
  // clang-format off
  constexpr Tile kTiles[]{
  //   split-K  tile      slices  stages     for rare formats
      {true,    16,  64,  2,      {5, 3, 3}, false},
      {true,    32,  64,  2,      {3, 3, 5}, true},
      {true,    32,  64,  1,      {7, 6, 4}, false},
      {true,    32, 128,  1,      {5, 3, 3}, true},
      {true,    64, 128,  1,      {7, 6, 5}, false},
      {true,   128, 128,  1,      {4, 4, 3}, true},
      {false,   64,  64,  1,      {8, 8, 7}, false},
      {false,  128,  64,  1,      {5, 5, 4}, true},
      {false,  128, 128,  1,      {4, 4, 3}, true},
      {false,  192, 128,  1,      {6, 6, 5}, false},
      {false,  256, 128,  1,      {5, 5, 4}, true}};
  // clang-format on
  for (const Decoding decoding : kernels::kDecodings) {
    const Format format = facts_of(decoding).format;
    const auto by_bits = formats::is_packed(format) ? &Stages::four_bits : &Stages::eight_bits;
    for (const DType values : {DType::bf16, DType::fp16}) {
      for (const Tile& tile : kTiles) {
        if (decoding == Decoding::int4_by_16 && !tile.for_rare_formats) continue;
        add(Instance{.format = format,
                     .split_k = tile.split_k,
                     .tokens = tile.tokens,
                     .channels = tile.channels,
                     .stages = decoding == Decoding::banked_table ? tile.stages.table : tile.stages.*by_bits,
                     .decoding = decoding,
                     .values = values,
                     .k_slices = tile.k_slices});
      }
    }
  }
}

template <class Add>
constexpr void for_each_fp8_by_4_bit_instance(Add add) {
  constexpr Instance kTiles[]{{.split_k = true, .tokens = 16, .channels = 64, .stages = 8, .k_slices = 2},
                              {.split_k = true, .tokens = 32, .channels = 64, .stages = 6, .k_slices = 2},
                              {.split_k = true, .tokens = 32, .channels = 64, .stages = 12},
                              {.split_k = true, .tokens = 32, .channels = 128, .stages = 8},
                              {.split_k = true, .tokens = 64, .channels = 64, .stages = 8, .k_slices = 2},
                              {.split_k = true, .tokens = 128, .channels = 64, .stages = 5, .k_slices = 2},
                              {.split_k = true, .tokens = 128, .channels = 128, .stages = 8},
                              {.tokens = 64, .channels = 64, .stages = 12},
                              {.tokens = 128, .channels = 64, .stages = 10},
                              {.tokens = 128, .channels = 128, .stages = 8},
                              {.tokens = 256, .channels = 128, .stages = 5},
                              {.split_k = true, .tokens = 32, .channels = 128, .stages = 7, .grouped = true},
                              {.tokens = 128, .channels = 128, .stages = 7, .grouped = true},
                              {.tokens = 256, .channels = 128, .stages = 5, .grouped = true}};
  for (const Decoding decoding : {Decoding::int4, Decoding::e2m1}) {
    for (Instance instance : kTiles) {
      instance.format = facts_of(decoding).format;
      instance.decoding = decoding;
      instance.values = DType::e4m3;
      // An int4 weight's scales need promotion.
      if (decoding == Decoding::e2m1 && !instance.split_k && !instance.grouped && instance.channels == 128)
        add(instance);
      instance.promotion = Promotion::unscaled;
      add(instance);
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
    if (decoding == Decoding::banked_table) continue;
    for (const DType values : {DType::bf16, DType::fp16}) {
      add_both({.format = format, .decoding = decoding, .values = values}, four_bits ? 5 : 3,
               four_bits ? 7 : 5);
    }
  }
}

inline constexpr auto kInstances = plan::make_table<Instance>([](auto add) {
  for_each_8_bit_instance(add);
  for_each_weight_only_instance(add);
  for_each_fp8_by_4_bit_instance(add);
  for_each_grouped_instance(add);
});

// instantiate.cpp defines this.
const void* weight_sums_kernel();

}  // namespace narrowcast::matmul::sm90
