#include "narrowcast/scheme.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "api/message.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/formats/scale_grid.hpp"

namespace narrowcast {
namespace {

using api::invalid;
using api::name_in;

bool is_supported(Block block) {
  const int size = block.columns;
  const bool group =
      block.rows == 1 && size >= 16 && size <= 256 && std::has_single_bit(static_cast<unsigned>(size));
  return group || block == Block::tensor() || block == Block::token() || block == Block::tile();
}

Status validate_numbers(const Scheme& scheme) {
  // The half step is for compressed-tensors, which aims int4 at 7.5 and int8 at 127.5.
  const float highest =
      formats::highest_value(scheme.format) + (formats::is_integer(scheme.format) ? 0.5F : 0);
  if (scheme.code_max && !(*scheme.code_max >= 2 && *scheme.code_max <= highest)) {
    return invalid("code_max is ", *scheme.code_max, "; for ", scheme.format, " it must be from 2 to ",
                   highest);
  }
  // As bits, since the thread may be flushing subnormals. Negative values and NaN land above the range.
  const float least = formats::default_min_scale(scheme.scale_format);
  const float most = formats::largest_finite(formats::scale_dtype(scheme.scale_format));
  const uint32_t min_scale = formats::bits_of(formats::min_scale(scheme));
  if (min_scale < formats::bits_of(least) || min_scale > formats::bits_of(most)) {
    return invalid("min_scale is ", formats::min_scale(scheme), "; for ", scheme.scale_format,
                   " scales it must be from ", least, " to ", most);
  }
  if (scheme.amax_limit && !(*scheme.amax_limit > 0)) {
    return invalid("amax_limit is ", *scheme.amax_limit, "; it must be positive");
  }
  return {};
}

Status validate_zero_point(const Scheme& scheme) {
  if (!formats::is_integer(scheme.format)) {
    return invalid("zero_point needs an integer format, not ", scheme.format, "; use int8 or int4");
  }
  const auto conflict = [](const char* other) {
    return invalid("zero_point cannot be combined with ", other, "; leave one of them out");
  };
  if (scheme.pow2 != Pow2::none) return conflict("pow2");
  if (scheme.amax_limit) return conflict("amax_limit");
  if (scheme.code_max) return conflict("code_max");
  if (scheme.rounding == Rounding::toward_zero) return conflict("rounding toward_zero");
  if (size_of(formats::scale_dtype(scheme.scale_format)) == 1) {
    return invalid("zero_point needs a scale_format of fp32, bf16 or fp16, not ", scheme.scale_format);
  }
  return {};
}

}  // namespace

std::string_view name(Format format) {
  const char* text = formats::facts_of(format).name;
  return text == nullptr ? "" : text;
}

std::string_view name(ScaleFormat format) {
  return name_in(format, {"fp32", "bf16", "fp16", "e4m3", "e8m0"});
}
std::string_view name(Pow2 pow2) { return name_in(pow2, {"none", "up", "floor", "even"}); }
std::string_view name(Rounding rounding) { return name_in(rounding, {"nearest_even", "toward_zero"}); }

std::string_view name(ScaleLayout layout) {
  return name_in(
      layout, {"row_major", "column_major", "column_major_aligned", "tiled_128x4", "tiled_8x4", "tiled_amd"});
}

std::string_view name(DType dtype) {
  return name_in(dtype, {"absent", "fp32", "fp16", "bf16", "e4m3", "e4m3fnuz", "e5m2", "e8m0", "int8",
                         "uint8", "int32"});
}

Status validate(const Scheme& scheme) {
  if (name(scheme.format).empty() || scheme.scale_format > ScaleFormat::e8m0 || scheme.pow2 > Pow2::even ||
      scheme.rounding > Rounding::toward_zero || scheme.scale_layout > ScaleLayout::tiled_amd) {
    return invalid(
        "a field of the scheme holds a value outside its enumeration; use the names in scheme.hpp");
  }
  if (!is_supported(scheme.block)) {
    return invalid(
        "block is ", scheme.block,
        "; it must be (-1, -1), (1, -1), (128, 128), or (1, g) with g one of 16, 32, 64, 128 and 256");
  }
  const bool integer = formats::is_integer(scheme.format);
  if (scheme.zero_point) NC_RETURN_IF_ERROR(validate_zero_point(scheme));
  if (scheme.scale_format == ScaleFormat::e8m0 && scheme.pow2 == Pow2::none) {
    return invalid("scale_format e8m0 holds only powers of two; set pow2 to up, floor or even");
  }
  if (scheme.pow2 == Pow2::even &&
      formats::facts_of(scheme.format).encoding != formats::Encoding::minifloat) {
    return invalid("pow2 even needs a fixed mantissa width, which ", scheme.format,
                   " lacks; use up or floor");
  }
  if (scheme.rounding == Rounding::toward_zero && !integer) {
    return invalid("rounding toward_zero needs an integer format, not ", scheme.format, "; use nearest_even");
  }
  if (formats::is_tiled(scheme.scale_layout) && size_of(formats::scale_dtype(scheme.scale_format)) != 1) {
    return invalid("scale_layout ", scheme.scale_layout, " needs a scale_format of e4m3 or e8m0, not ",
                   scheme.scale_format);
  }
  return validate_numbers(scheme);
}

std::span<const presets::Named> presets::all() {
  const std::span<const Named> named = all_with_zero_points();
  return {named.begin(),
          std::ranges::find_if(named, [](const Named& each) { return each.scheme.zero_point; })};
}

std::span<const presets::Named> presets::all_with_zero_points() {
  // Presets with zero points come last, since all() ends at the first of them.
  static constexpr std::array kAll = std::to_array<Named>({
      {"fp8_tensor", fp8_tensor},
      {"fp8_token", fp8_token},
      {"fp8_group128", fp8_group128},
      {"fp8_block128", fp8_block128},
      {"int8_tensor", int8_tensor},
      {"int8_token", int8_token},
      {"int8_group128", int8_group128},
      {"int4_group128", int4_group128},
      {"hif8_token", hif8_token},
      {"nvfp4", nvfp4},
      {"mxfp4", mxfp4},
      {"mxfp8", mxfp8},
      {"int4_group32", int4_group32},
      {"int4_group128_zp", int4_group128_zp},
      {"int4_group32_zp", int4_group32_zp},
  });
  return kAll;
}

}  // namespace narrowcast
