// A tuned kernel is the general one with some arguments pinned to constants: the compiler folds the rest.
// plan/instances.hpp chooses a tuned kernel only where pinning changes nothing.
#pragma once

#include <bit>
#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"

namespace narrowcast::kernels {

// An Instance as a type. Its parameters show in a kernel's name, for profilers.
template <int Width, int Packs, DType T = DType::none, Format F = Format::e4m3,
          ScaleFormat S = ScaleFormat::fp32, int Group = 0, bool Flat = false, Input I = Input::aligned,
          Output O = Output::plain>
struct Recipe {
  static constexpr int kWidth = Width;
  static constexpr int kPacks = Packs;
  static constexpr DType kDType = T;
  static constexpr bool kGeneral = T == DType::none;

  static constexpr int kGroup = Group;
  static constexpr bool kFlat = Flat;
  static constexpr Input kInput = I;
  static constexpr bool kRagged = with_any_options(I) == Input::ragged;
  static constexpr bool kGates = gates(I);
  static constexpr bool kUsualNorm = I == Input::norm || I == Input::norm_with_residual;

  static constexpr Instance as(Family family) { return {family, Width, Packs, T, F, S, Group, Flat, I, O}; }

  NC_DEVICE static QuantizeArgs pin(QuantizeArgs args) {
    // No plan gets here. In a build for several targets, this leaves the others an empty kernel to compile.
    if constexpr (F == Format::e4m3fnuz) {
      if (!device::isa().amd_fnuz) __builtin_trap();
    }
    if constexpr (!kGeneral) {
      args.x.dtype = T;
      args.x.transposed = false;
      if (O != Output::scattered) args.scatter = {};
      if (kGates) args.x.prologue = problem::Prologue::gate;
      if (I == Input::silu) {
        args.x.activation = Activation::silu;
        args.x.keeps_y = false;
      }
      if (kUsualNorm) {
        args.x.adds_residual = I == Input::norm_with_residual;
        args.x.keeps_y = args.rule.is_static = false;
        args.x.weight.dtype = T;
      }
      args.amax.dtype = DType::fp32;
      args.rule.format = F;
      args.rule.zero_point = O == Output::zero_points;
      args.rule.amax_only = false;
      args.rule.saturate = true;
      if (!formats::is_integer(F) || O == Output::zero_points) args.rule.toward_zero = false;
      if (S != ScaleFormat::fp32 || O == Output::zero_points) args.rule.pow2 = S == ScaleFormat::e8m0;
      if (Group != 0) args.lanes_log2 = std::countr_zero(unsigned{Group / Width});
      pin_scales(args.out_scale, args.out_zero_point, args.out_global_scale, args.scale_grid);
      pin_scales(args.given_scale, args.given_zero_point, args.given_global_scale, args.scale_grid);
    }
    if constexpr (kFlat) {
      args.x.rows = 1;
      args.x.num_rows = nullptr;
      args.scale_grid.layout = ScaleLayout::row_major;
      if (S == ScaleFormat::fp32) args.rule.pow2 = false;
    }
    return args;
  }

  NC_DEVICE static DequantizeArgs pin(DequantizeArgs args) {
    if constexpr (!kGeneral) {
      args.dtype = T;
      args.format = F;
      args.offset = {};
      pin_scales(args.scales.scale, args.scales.zero_point, args.scales.global_scale, args.scale_grid);
    }
    return args;
  }

 private:
  NC_DEVICE static void pin_scales(problem::Array& scale, problem::Array& zero_point,
                                   problem::Array& global_scale, formats::ScaleGrid& grid) {
    scale.dtype = formats::scale_dtype(S);
    zero_point = {O == Output::zero_points ? zero_point.data : nullptr, DType::int32};
    if (S != ScaleFormat::e4m3) global_scale = {};
    // The strides tell the layouts of 16- and 32-bit scales apart.
    if (size_of(formats::scale_dtype(S)) > 1) grid.layout = ScaleLayout::row_major;
  }
};

}  // namespace narrowcast::kernels
