// How a tensor is quantized. docs/numerics.md gives the formula behind each field.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "narrowcast/status.hpp"

namespace narrowcast {

enum class Format : uint8_t { e4m3, e4m3fnuz, e5m2, int8, int4, e2m1, hif8 };
enum class ScaleFormat : uint8_t { fp32, bf16, fp16, e4m3, e8m0 };
enum class Pow2 : uint8_t { none, up, floor, even };
enum class Rounding : uint8_t { nearest_even, toward_zero };
enum class ScaleLayout : uint8_t {
  row_major,
  column_major,
  column_major_aligned,
  tiled_128x4,
  tiled_8x4,
  tiled_amd,
};

// These return an empty name for a value outside the enumeration.
std::string_view name(Format format);
std::string_view name(ScaleFormat format);
std::string_view name(Pow2 pow2);
std::string_view name(Rounding rounding);
std::string_view name(ScaleLayout layout);

// The elements that share one scale; -1 means all.
struct Block {
  int rows = -1;
  int columns = -1;

  static constexpr Block tensor() { return {-1, -1}; }
  static constexpr Block token() { return {1, -1}; }
  static constexpr Block group(int size) { return {1, size}; }
  static constexpr Block tile() { return {128, 128}; }
  constexpr bool operator==(const Block&) const = default;
};

struct Scheme {
  Format format = Format::e4m3;
  Block block{};
  ScaleFormat scale_format = ScaleFormat::fp32;
  Pow2 pow2 = Pow2::none;
  ScaleLayout scale_layout = ScaleLayout::row_major;
  std::optional<float> code_max{};
  std::optional<float> min_scale{};
  std::optional<float> amax_limit{};
  Rounding rounding = Rounding::nearest_even;
  bool zero_point = false;

  // Whether a global scale multiplies the block scales, as in NVFP4.
  constexpr bool two_level() const { return scale_format == ScaleFormat::e4m3 && pow2 == Pow2::none; }
  constexpr bool operator==(const Scheme&) const = default;
};

// Refuses a combination that has no meaning. Every operation does this too.
Status validate(const Scheme& scheme);

namespace presets {

inline constexpr Scheme fp8_tensor{Format::e4m3, Block::tensor()};
inline constexpr Scheme fp8_token{Format::e4m3, Block::token()};
inline constexpr Scheme fp8_group128{Format::e4m3, Block::group(128)};
inline constexpr Scheme fp8_block128{Format::e4m3, Block::tile()};
inline constexpr Scheme int8_tensor{Format::int8, Block::tensor()};
inline constexpr Scheme int8_token{Format::int8, Block::token()};
inline constexpr Scheme int8_group128{Format::int8, Block::group(128)};
inline constexpr Scheme int4_group128{Format::int4, Block::group(128)};
inline constexpr Scheme int4_group32{Format::int4, Block::group(32)};
inline constexpr Scheme int4_group128_zp{
    .format = Format::int4, .block = Block::group(128), .zero_point = true};
inline constexpr Scheme int4_group32_zp{
    .format = Format::int4, .block = Block::group(32), .zero_point = true};
inline constexpr Scheme hif8_token{Format::hif8, Block::token()};
inline constexpr Scheme nvfp4{Format::e2m1, Block::group(16), ScaleFormat::e4m3};
inline constexpr Scheme mxfp4{Format::e2m1, Block::group(32), ScaleFormat::e8m0, Pow2::up};
inline constexpr Scheme mxfp8{Format::e4m3, Block::group(32), ScaleFormat::e8m0, Pow2::up};

struct Named {
  std::string_view name;
  Scheme scheme;
};

// The presets that need no buffer for zero points. Programs written for 0.1 loop over these and give none.
std::span<const Named> all();
// Those of all(), and then the presets that have zero points.
std::span<const Named> all_with_zero_points();

}  // namespace presets
}  // namespace narrowcast
