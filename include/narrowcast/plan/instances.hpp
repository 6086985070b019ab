// The table of compiled kernels. Whatever no tuned entry covers runs on its family's general kernel.
#pragma once

#include <initializer_list>

#include "narrowcast/kernels/arguments.hpp"
#include "narrowcast/plan/table.hpp"

namespace narrowcast::plan {

using kernels::Family;
using kernels::Input;
using kernels::Instance;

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
  };
  constexpr auto kRagged = Input::ragged;
  constexpr auto kGated = Input::gated;
  constexpr bool kFlat = true;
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
        for (const auto& [width, packs, flat, input] : work)
          add(Instance{family, width, packs, dtype, format, scale_format, group, flat, input});
      }
    }
  };
  const auto general = [&add](Family family, int width = 8) { add(Instance{family, width, 1}); };

  general(Family::groups);
  tuned(Family::groups,
        {fp8.in_groups_of(128), fnuz.in_groups_of(128), int8.in_groups_of(128), mxfp8.in_groups_of(32)},
        {{8, 1}, {8, 1, kFlat}});
  tuned(Family::groups, {int4.in_groups_of(128), nvfp4.in_groups_of(16), mxfp4.in_groups_of(32)},
        {{8, 1}, {16, 1}, {8, 1, kFlat}, {16, 1, kFlat}});
  tuned(Family::groups, {fp8, fnuz, int8, hif8}, {{8, 1}, {16, 1}});
  const std::initializer_list<Types> groups_of_128{fp8.in_groups_of(128), fnuz.in_groups_of(128),
                                                   int8.in_groups_of(128)};
  const std::initializer_list<Types> small_groups{nvfp4.in_groups_of(16), mxfp4.in_groups_of(32),
                                                  mxfp8.in_groups_of(32)};
  tuned(Family::groups, groups_of_128, {{8, 1, !kFlat, kRagged}, {8, 1, !kFlat, kGated}});
  tuned(Family::groups, small_groups, {{8, 1, !kFlat, kGated}});
  tuned(Family::groups, groups_of_128, {{8, 1}}, {DType::fp32});
  general(Family::rows);
  tuned(Family::rows, {fp8, fnuz, int8},
        {{8, 2, !kFlat, kRagged}, {8, 4, !kFlat, kRagged}, {8, 2, !kFlat, kGated}});
  tuned(Family::rows, {fp8, fnuz, int8}, {{8, 2}}, {DType::fp32});
  tuned(Family::rows, {fp8, fnuz, int8, hif8}, {{8, 1}, {8, 2}, {8, 4}, {16, 1}});
  tuned(Family::row_slices, {fp8, fnuz, int8}, {{8, 2}, {8, 4}, {8, 8}});
  general(Family::tiles);
  tuned(Family::tiles, {fp8, fnuz}, {{16, 2}});
  general(Family::normalized);
  const std::initializer_list<Work> norms{
      {8, 2}, {8, 2, !kFlat, Input::norm}, {8, 2, !kFlat, Input::norm_with_residual}};
  tuned(Family::normalized, {fp8, fnuz, int8}, norms);
  tuned(Family::normalized, {fp8.in_groups_of(128), fnuz.in_groups_of(128)}, norms);
  tuned(Family::normalized, {int8.in_groups_of(128)}, {{8, 2}});
  tuned(Family::normalized, small_groups, {{8, 2}});
  general(Family::given_scale);
  tuned(Family::given_scale, {fp8, fnuz, int8}, {{8, 1}, {8, 1, kFlat}, {8, 1, !kFlat, kGated}});
  tuned(Family::given_scale, {fp8, fnuz, int8}, {{8, 1}}, {DType::fp32});
  general(Family::given_amax);
  tuned(Family::given_amax, {fp8, fnuz, int8}, {{8, 1}, {8, 1, kFlat}, {16, 1}});
  general(Family::partials);
  tuned(Family::partials, {fp8}, {{8, 1}, {8, 2}, {8, 4}});  // of these types, only the values' matters
  general(Family::dequantize);
  tuned(Family::dequantize, {fp8, int8, int4, hif8, nvfp4, mxfp4, mxfp8}, {{8, 1}, {8, 2}});
  tuned(Family::dequantize, {fp8, int8, int4, hif8, nvfp4, mxfp4, mxfp8}, {{4, 1}, {4, 2}}, {DType::fp32});
  general(Family::copy_scales, 1);
  general(Family::fnuz_codes);
}

inline constexpr auto kInstances = make_table<Instance>([](auto add) { for_each_instance(add); });

}  // namespace narrowcast::plan
