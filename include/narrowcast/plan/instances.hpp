// The table of compiled quantizers. Whatever no tuned entry covers runs on its family's general kernel.
#pragma once

#include <initializer_list>

#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/plan/table.hpp"

namespace narrowcast::plan {

using kernels::Family;
using kernels::Input;
using kernels::Instance;
using kernels::Output;

// In the order of Family.
template <class Add>
constexpr void for_each_instance(Add add) {
  struct Types {
    Format format;
    ScaleFormat scale_format = ScaleFormat::fp32;
    int group = 0;

    constexpr Types in_groups_of(int size) const { return {format, scale_format, size}; }
  };
  struct Work {
    int width;
    int packs;
    bool flat = false;
    Input input = Input::aligned;
    Output output = Output::plain;
  };
  constexpr Types fp8{Format::e4m3};
  constexpr Types fnuz{Format::e4m3fnuz};
  constexpr Types int8{Format::int8};
  constexpr Types int4{Format::int4};
  constexpr Types hif8{Format::hif8};
  constexpr Types nvfp4{Format::e2m1, ScaleFormat::e4m3};
  constexpr Types mxfp4{Format::e2m1, ScaleFormat::e8m0};
  constexpr Types mxfp8{Format::e4m3, ScaleFormat::e8m0};

  const auto tuned = [&add](Family family, std::initializer_list<Types> types,
                            std::initializer_list<Work> work,
                            std::initializer_list<DType> dtypes = {DType::bf16, DType::fp16}) {
    for (const DType dtype : dtypes) {
      for (const auto& [format, scale_format, group] : types) {
        for (const auto& [width, packs, flat, input, output] : work)
          add(Instance{.family = family,
                       .width = width,
                       .packs = packs,
                       .dtype = dtype,
                       .format = format,
                       .scale_format = scale_format,
                       .group = group,
                       .flat = flat,
                       .input = input,
                       .output = output});
      }
    }
  };
  const auto general = [&add](Family family, int width = 8) {
    add(Instance{.family = family, .width = width, .packs = 1});
  };

  general(Family::groups);
  tuned(Family::groups,
        {fp8.in_groups_of(128), fnuz.in_groups_of(128), int8.in_groups_of(128), mxfp8.in_groups_of(32)},
        {{.width = 8, .packs = 1}, {.width = 8, .packs = 1, .flat = true}});
  tuned(Family::groups,
        {int4.in_groups_of(128), int4.in_groups_of(32), nvfp4.in_groups_of(16), mxfp4.in_groups_of(32)},
        {{.width = 8, .packs = 1},
         {.width = 16, .packs = 1},
         {.width = 8, .packs = 1, .flat = true},
         {.width = 16, .packs = 1, .flat = true}});
  tuned(Family::groups, {fp8, fnuz, int8, hif8}, {{.width = 8, .packs = 1}, {.width = 16, .packs = 1}});
  const std::initializer_list<Types> groups_of_128{fp8.in_groups_of(128), fnuz.in_groups_of(128),
                                                   int8.in_groups_of(128)};
  const std::initializer_list<Types> small_groups{nvfp4.in_groups_of(16), mxfp4.in_groups_of(32),
                                                  mxfp8.in_groups_of(32)};
  tuned(Family::groups, groups_of_128,
        {{.width = 8, .packs = 1, .input = Input::ragged},
         {.width = 8, .packs = 1, .input = Input::by_fours},
         {.width = 8, .packs = 1, .input = Input::gated},
         {.width = 8, .packs = 1, .input = Input::silu}});
  tuned(Family::groups, small_groups, {{.width = 8, .packs = 1, .input = Input::gated}});
  tuned(Family::groups, groups_of_128, {{.width = 8, .packs = 1}}, {DType::fp32});
  tuned(Family::groups, {int8, int4},
        {{.width = 8, .packs = 1, .output = Output::zero_points},
         {.width = 16, .packs = 1, .output = Output::zero_points}});
  tuned(Family::groups, {int4.in_groups_of(128), int4.in_groups_of(32)},
        {{.width = 16, .packs = 1, .flat = true, .output = Output::zero_points}});
  const std::initializer_list<Work> smoothed_or_scattered{
      {.width = 8, .packs = 1, .input = Input::smoothed},
      {.width = 8, .packs = 1, .output = Output::scattered}};
  tuned(Family::groups, {fp8, fnuz, int8}, smoothed_or_scattered);
  tuned(Family::groups, {nvfp4, mxfp4}, {{.width = 8, .packs = 1, .output = Output::scattered}});
  general(Family::rows);
  tuned(Family::rows, {fp8, fnuz, int8},
        {{.width = 8, .packs = 2, .input = Input::ragged},
         {.width = 8, .packs = 2, .input = Input::by_fours},
         {.width = 8, .packs = 4, .input = Input::ragged},
         {.width = 8, .packs = 2, .input = Input::gated},
         {.width = 8, .packs = 2, .input = Input::silu}});
  tuned(Family::rows, {fp8, fnuz, int8}, {{.width = 8, .packs = 2}}, {DType::fp32});
  tuned(Family::rows, {fp8, fnuz, int8, hif8},
        {{.width = 8, .packs = 1},
         {.width = 8, .packs = 2},
         {.width = 8, .packs = 4},
         {.width = 16, .packs = 1}});
  tuned(Family::rows, {int8, int4},
        {{.width = 8, .packs = 2, .output = Output::zero_points},
         {.width = 8, .packs = 4, .output = Output::zero_points}});
  tuned(Family::rows, {fp8, fnuz, int8},
        {{.width = 8, .packs = 2, .input = Input::smoothed},
         {.width = 8, .packs = 2, .output = Output::scattered}});
  tuned(Family::row_slices, {fp8, fnuz, int8},
        {{.width = 8, .packs = 2}, {.width = 8, .packs = 4}, {.width = 8, .packs = 8}});
  general(Family::tiles);
  tuned(Family::tiles, {fp8, fnuz},
        {{.width = 16, .packs = 2},
         {.width = 8, .packs = 4, .input = Input::ragged},
         {.width = 8, .packs = 4, .input = Input::by_fours}});
  general(Family::normalized);
  const std::initializer_list<Work> norms{{.width = 8, .packs = 2},
                                          {.width = 8, .packs = 2, .input = Input::norm},
                                          {.width = 8, .packs = 2, .input = Input::norm_with_residual}};
  tuned(Family::normalized, {fp8, fnuz, int8}, norms);
  tuned(Family::normalized, {fp8.in_groups_of(128), fnuz.in_groups_of(128)}, norms);
  tuned(Family::normalized, {int8.in_groups_of(128)}, {{.width = 8, .packs = 2}});
  tuned(Family::normalized, small_groups, {{.width = 8, .packs = 2}});
  const std::initializer_list<Types> by_row_or_128{fp8, fnuz, int8, fp8.in_groups_of(128),
                                                   fnuz.in_groups_of(128)};
  tuned(
      Family::normalized, by_row_or_128,
      {{.width = 8, .packs = 2, .input = Input::ragged}, {.width = 8, .packs = 2, .input = Input::by_fours}});
  tuned(Family::normalized, by_row_or_128, {{.width = 8, .packs = 2}}, {DType::fp32});
  tuned(Family::short_normalized, {fp8, fnuz, int8},
        {{.width = 8, .packs = 2}, {.width = 8, .packs = 2, .input = Input::norm}});
  tuned(Family::transposed, {fp8, fnuz, int8, int4, nvfp4, mxfp4, mxfp8}, {{.width = 8, .packs = 8}});
  general(Family::searched);
  general(Family::given_scale);
  tuned(Family::given_scale, {fp8, fnuz, int8}, smoothed_or_scattered);
  tuned(Family::given_scale, {int8}, {{.width = 8, .packs = 1, .output = Output::zero_points}});
  tuned(Family::given_scale, {fp8, fnuz, int8},
        {{.width = 8, .packs = 1},
         {.width = 8, .packs = 1, .flat = true},
         {.width = 8, .packs = 1, .input = Input::gated}});
  tuned(Family::given_scale, {fp8, fnuz, int8}, {{.width = 8, .packs = 1}}, {DType::fp32});
  general(Family::given_amax);
  tuned(Family::given_amax, {fp8, fnuz, int8},
        {{.width = 8, .packs = 1}, {.width = 8, .packs = 1, .flat = true}, {.width = 16, .packs = 1}});
  tuned(Family::given_amax, {int8}, {{.width = 16, .packs = 1, .output = Output::zero_points}});
  general(Family::partials);
  tuned(
      Family::partials, {fp8},
      {{.width = 8, .packs = 1},
       {.width = 8, .packs = 2},
       {.width = 8, .packs = 4},
       {.width = 8, .packs = 4, .output = Output::zero_points}});  // of these types, only the values' matters
  general(Family::dequantize);
  tuned(Family::dequantize, {fp8, int8, int4, hif8, nvfp4, mxfp4, mxfp8},
        {{.width = 8, .packs = 1}, {.width = 8, .packs = 2}});
  tuned(Family::dequantize, {fp8, int8, int4, hif8, nvfp4, mxfp4, mxfp8},
        {{.width = 4, .packs = 1}, {.width = 4, .packs = 2}}, {DType::fp32});
  tuned(Family::dequantize, {int8, int4}, {{.width = 8, .packs = 2, .output = Output::zero_points}});
  tuned(Family::dequantize, {int8, int4}, {{.width = 4, .packs = 2, .output = Output::zero_points}},
        {DType::fp32});
  general(Family::copy_scales, 1);
  general(Family::fnuz_codes);
}

inline constexpr auto kInstances = make_table<Instance>([](auto add) { for_each_instance(add); });

}  // namespace narrowcast::plan
