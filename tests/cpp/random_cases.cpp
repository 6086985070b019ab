#include "tests/cpp/random_cases.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::test {
namespace {

int64_t slots_in(const TensorLayout& layout) {
  return static_cast<int64_t>(layout.bytes()) / size_of(layout.dtype);
}

}  // namespace

Bytes Random::bytes(size_t count) {
  Bytes result(count);
  std::ranges::generate(result, [this] { return static_cast<uint8_t>(engine_()); });
  return result;
}

float Random::extreme() {
  using Limits = std::numeric_limits<float>;
  const float magnitude = pick({0.0F, Limits::denorm_min(), 0x1p-133F, 0x1p-126F, 0x1p-24F, 65504.0F,
                                0x1.FEp127F, Limits::max(), Limits::infinity(), Limits::quiet_NaN()});
  return one_in(2) ? magnitude : -magnitude;
}

Values Random::values(DType dtype, int64_t count, bool extremes) {
  if (size_of(dtype) == 1) return {dtype, bytes(count)};
  std::vector<float> result;
  while (std::ssize(result) < count) {
    const bool wide = extremes && one_in(2);
    const int64_t reach = dtype == DType::fp16 ? 14 : 127;
    const auto exponent = static_cast<int>(wide ? between(-reach - 12, reach) : between(-4, 4));
    // Few significant bits make exact ties likely.
    const int64_t steps = pick({4, 64, 1 << 23});
    const float size = extremes && one_in(8) ? 0 : std::ldexp(1.0F, exponent);
    for (int64_t left = pick({1, 16, 100, 600, 5000}); left > 0 && std::ssize(result) < count; --left) {
      result.push_back(size * (static_cast<float>(between(-steps, steps)) / static_cast<float>(steps)));
    }
  }
  while (extremes && count > 0 && one_in(2)) result[between(0, count - 1)] = extreme();
  return Values::of(dtype, result);
}

Scheme Random::scheme() {
  const std::span<const presets::Named> named = presets::all_with_zero_points();
  while (true) {
    Scheme scheme = named[between(0, std::ssize(named) - 1)].scheme;
    if (one_in(2)) scheme.format = static_cast<Format>(between(0, formats::kFormatCount - 1));
    if (one_in(3))
      scheme.block =
          pick({Block::tensor(), Block::token(), Block::tile(), Block::group(16 << between(0, 4))});
    if (one_in(3)) scheme.scale_format = static_cast<ScaleFormat>(between(0, 4));
    if (one_in(3)) scheme.pow2 = static_cast<Pow2>(between(0, 3));
    if (one_in(2)) scheme.scale_layout = static_cast<ScaleLayout>(between(0, 5));
    if (one_in(6)) scheme.code_max = pick({2.0F, 5.3F, 7.5F, 100.0F, 224.0F});
    if (one_in(6)) scheme.min_scale = pick({1e-10F, 0x1p-6F, 3.0F, 400.0F});
    if (one_in(6)) scheme.amax_limit = pick({1e-38F, 0.7F, 1200.0F});
    if (one_in(4)) scheme.rounding = Rounding::toward_zero;
    scheme.zero_point = one_in(3);
    if (validate(scheme).ok()) return scheme;
  }
}

Dims Random::shape(Block block) {
  const int64_t columns =
      pick({between(0, 40), 8 * between(1, 40), 16 * between(1, 20), 128 * between(1, 9), between(41, 1100)});
  if (block == Block::tile()) return {between(1, 2), pick({between(0, 9), between(126, 131)}), columns % 272};
  if (one_in(12)) return {between(1, 2), pick<int64_t>({4096, 8200, 9001, 33024})};
  return pick({Dims{columns}, Dims{between(0, 9), columns}, Dims{between(2, 3), between(1, 3), columns},
               Dims{between(30, 140), columns % 96}});
}

Placement Random::placement() {
  if (!one_in(3)) return {};
  return {pick({0, 0, 1, 2, 4, 8, 16}), pick({0, 1, 3, 4, 8, 16, 48})};
}

plan::Choices Random::choices() {
  if (one_in(3)) return {};
  return {.general = one_in(8),
          .two_pass = one_in(2),
          .whole_rows = one_in(2),
          .plain_launch = one_in(4),
          .width = pick({0, 8, 16}),
          .packs = pick({0, 1, 2, 4}),
          .threads = pick({0, 0, 32, 64, 192, 1024}),
          .partials = pick({0, 1, 9, 512}),
          .blocks_per_launch = pick({0, 0, 0, 3})};
}

void Random::add_options(Case& call) {
  const Scheme& scheme = call.scheme;
  const TensorLayout scales = quantized_layout(call.shape, scheme).scale;
  const bool per_tensor = scheme.block == Block::tensor();
  const auto float_type = [this] { return pick({DType::fp32, DType::fp32, DType::fp16, DType::bf16}); };
  const auto any_float = [this] {
    return one_in(4) ? extreme() : std::ldexp(1.37F, static_cast<int>(between(-12, 2)));
  };

  if (one_in(4)) {
    if (per_tensor && scheme.scale_format == ScaleFormat::fp32 && !scheme.zero_point && one_in(2)) {
      call.scale_value = any_float();
    } else {
      call.scale = values(scales.dtype, slots_in(scales), one_in(2));
    }
    if (scheme.zero_point) call.zero_point = {DType::int32, quantized(scheme, call.shape).zero_point};
    if (scheme.two_level()) call.global_scale = any_float();
  } else if (scheme.two_level() && one_in(2)) {
    call.global_scale = any_float();
  } else if (!scheme.zero_point && (scheme.two_level() || per_tensor || scheme.block == Block::token()) &&
             one_in(4)) {
    call.amax = values(float_type(),
                       scheme.two_level() || per_tensor
                           ? 1
                           : element_count(quantized_layout(call.shape, presets::fp8_token).scale.shape),
                       one_in(2));
  }
  if (one_in(8)) call.channel_scale = values(float_type(), call.shape.back(), one_in(4));
  if (one_in(5)) call.num_rows = static_cast<int32_t>(pick({between(-1, 9), between(0, 300)}));
  if (one_in(10)) {
    call.x = values(pick({DType::e4m3, DType::e4m3fnuz, DType::e5m2}), element_count(call.shape), false);
    // Else nearly every long block would hold a NaN.
    for (uint8_t& code : call.x.bytes) code = (code & 0x7F) >= 0x7C || code == 0x80 ? code & 0x3F : code;
    if (!call.x.bytes.empty() && one_in(4)) call.x.bytes.back() = pick({0x7C, 0x7F, 0x80});
    call.x_scale = any_float();
  }
}

Case Random::call() {
  Case call{.scheme = scheme()};
  call.shape = shape(call.scheme.block);
  call.x = values(pick({DType::bf16, DType::bf16, DType::fp16, DType::fp32}), element_count(call.shape),
                  one_in(2));
  call.x_placement = placement();
  call.code_placement = placement();
  call.choices = choices();
  add_options(call);
  return call;
}

void Random::add_importance(Case& call) {
  const bool for_each_matrix = call.shape.rank() == 3 && one_in(2);
  const DType dtype = pick({DType::fp32, DType::fp32, DType::bf16, DType::fp16});
  std::vector<float> weights = floats_of(
      dtype, values(dtype, call.shape.back() * (for_each_matrix ? call.shape[0] : 1), one_in(4)).bytes);
  for (float& weight : weights) weight = one_in(500) ? weight : std::abs(weight);
  call.importance = Values::of(dtype, weights);
}

void Random::add_slots(Case& call) {
  call.slot_count = between(0, 2 * call.shape[0] + 1);
  call.narrow_slots = one_in(2);
  std::vector<int64_t> slots(call.slot_count + call.shape[0]);
  std::iota(slots.begin(), slots.end(), -call.shape[0] / 2);
  std::ranges::shuffle(slots, engine_);
  slots.resize(call.shape[0]);
  // Its low half alone would be in range.
  if (!call.narrow_slots && !slots.empty() && one_in(4)) slots[0] += int64_t{1} << 32;
  call.slots = slots;
}

Result Random::quantized(const Scheme& scheme, const Dims& shape) {
  const QuantizedLayout layout = quantized_layout(shape, scheme);
  const int64_t scales = slots_in(layout.scale);
  Result q{scheme, shape, bytes(layout.data.bytes()), values(layout.scale.dtype, scales, true).bytes};
  if (scheme.two_level()) q.global_scale = values(DType::fp32, 1, true).bytes;
  if (scheme.zero_point) {
    std::vector<float> zero_points(scales);
    std::ranges::generate(zero_points, [this] { return static_cast<float>(between(-140, 140)); });
    q.zero_point = bytes_of(DType::int32, zero_points);
  }
  return q;
}

}  // namespace narrowcast::test
