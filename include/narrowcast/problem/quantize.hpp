// The arguments of the quantizers and their kin once they have been checked. A back end may trust them.
#pragma once

#include <cstdint>
#include <optional>

#include "narrowcast/formats/scale_grid.hpp"
#include "narrowcast/problem/operands.hpp"
#include "narrowcast/problem/scatter.hpp"
#include "narrowcast/problem/search.hpp"
#include "narrowcast/scheme.hpp"

namespace narrowcast::problem {

// Also `cast`, which writes no scales, and `amax`, which writes no codes.
struct Quantize {
  Scheme scheme{};
  Source x{};
  formats::Blocks blocks{};
  formats::ScaleGrid scale_grid{};
  Matrix codes{};
  Scales out{};
  Scales given{};
  std::optional<float> scale_value{};
  Array amax{};
  Importance importance{};
  Scatter scatter{};  // with it, `scale_grid` is the output's
  bool saturate = true;
  bool amax_only = false;  // each block's amax is stored as its scale

  constexpr bool is_static() const { return given.scale || scale_value; }

  // What a computed global scale aims the tensor's amax at. A search needs room to try larger scales.
  constexpr float largest_block_scale() const { return importance.values ? 224 : 448; }

  // A two-level scheme's given amax is the tensor's, so it is a block's only where that is the tensor.
  constexpr bool has_block_amax() const {
    return amax && (!scheme.two_level() || blocks.kind == formats::BlockKind::tensor);
  }
};

struct Dequantize {
  Matrix codes{};
  Matrix out{};
  uint32_t rows = 0;
  uint32_t columns = 0;
  Format format = Format::e4m3;
  DType dtype = DType::fp32;
  formats::Blocks blocks{};
  formats::ScaleGrid scale_grid{};
  Scales scales{};
  Array offset{};
};

// Copies one value for each block into another layout, and zeroes that layout's padding.
struct CopyScales {
  Array from{};
  Array to{};  // of the same type or, on a GPU, fp32
  formats::ScaleGrid from_grid{};
  formats::ScaleGrid to_grid{};
  bool doubled = false;
};

struct FnuzCodes {
  Matrix from{};
  Matrix to{};
  uint32_t rows = 0;
  uint32_t columns = 0;
};

}  // namespace narrowcast::problem
