// From a tile's sums to its output: scales, bias, activation, gate and rounding.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/encode.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/formats/linear_problem.hpp"
#include "narrowcast/kernels/activation.hpp"
#include "narrowcast/kernels/linear/arguments.hpp"

namespace narrowcast::kernels {

// A gated tile is the gate's rows, and then the same rows of the up projection.
struct WeightRow {
  uint32_t weight;
  uint32_t row;

  template <int Channels>
  static NC_DEVICE WeightRow of(const formats::LinearProblem& problem, const Tile& tile, uint32_t channel) {
    const bool up = problem.gated && channel >= Channels / 2;
    return {up ? 1U : 0U, tile.channel + channel - (up ? Channels / 2 : 0)};
  }
};

// A load whose conversion waits, so that several can be in flight.
class PendingFloat {
 public:
  NC_DEVICE PendingFloat(const formats::Array& array, uint64_t index, float otherwise, bool wanted = true)
      : bits_(formats::bits_of(otherwise)), dtype_(array && wanted ? array.dtype : DType::fp32) {
    if (array && wanted) bits_ = device::load_element(array, index);
  }

  NC_DEVICE float get() const {
    return dtype_ == DType::fp32 ? formats::float_of(bits_) : device::to_float(dtype_, bits_);
  }

 private:
  uint32_t bits_;
  DType dtype_;
};

struct alignas(8) Affine {
  float scale;
  float shift;
};

struct alignas(16) OutputScale {
  float scale;
  float reciprocal;
  float offset;

  // The residual corrects the quotient as in encoder.hpp, unless it overflows.
  NC_DEVICE float apply(float value) const {
    const float rough = value * reciprocal;
    const float exact = fmaf(fmaf(-rough, scale, value), reciprocal, rough);
    return (fabsf(exact) <= formats::largest_finite(DType::fp32) ? exact : rough) + offset;
  }
};

// What the main loop has left for the epilogue to apply.
struct Deferred {
  bool scales = false;
  const float* weight_sums = nullptr;  // [batches, weights, N], where a's zero point is deferred
};

// All that a tile's epilogue reads besides its sums, kept in shared memory.
template <int Tokens, int Channels>
struct alignas(16) Terms {
  device::Shared<Affine, Channels> channel;  // the shift is the bias
  device::Shared<Affine, Tokens> token;      // the shift is added to each code
  device::Shared<float, Channels> weight_sum;
  device::Shared<OutputScale, Channels> output;

  // `threads` threads share the work. Rows past an edge repeat the last one.
  NC_DEVICE void load(const formats::LinearProblem& problem, const Tile& tile, const Deferred& deferred,
                      uint32_t thread, uint32_t threads) {
    NC_NO_UNROLL
    for (uint32_t index = thread; index < Channels + Tokens; index += threads) {
      if (index < Channels) {
        load_channel(problem, tile, deferred, index);
      } else {
        load_token(problem, tile, deferred, index - Channels);
      }
    }
  }

  template <bool Shifted>
  NC_DEVICE float apply(float sum, const Affine& of_token, uint32_t channel_index) {
    if constexpr (Shifted) sum = fmaf(of_token.shift, weight_sum.load(channel_index), sum);
    const Affine of_channel = channel.load(channel_index);
    return fmaf(sum * of_token.scale, of_channel.scale, of_channel.shift);
  }

 private:
  NC_DEVICE void load_token(const formats::LinearProblem& problem, const Tile& tile, const Deferred& deferred,
                            uint32_t index) {
    const formats::Operand& a = problem.a;
    const uint64_t at = a.scale_index(tile.batch, {formats::smaller(tile.token + index, problem.m - 1), 0});
    const PendingFloat scale(a.scale, at, 1, deferred.scales);
    const PendingFloat shift(a.shift, at, 0, deferred.weight_sums != nullptr);
    const float global_scale = device::load_global_scale(a.global_scale);
    token.store(index, {scale.get() * global_scale, shift.get() * a.shift_sign()});
  }

  NC_DEVICE void load_channel(const formats::LinearProblem& problem, const Tile& tile,
                              const Deferred& deferred, uint32_t index) {
    const WeightRow place = WeightRow::of<Channels>(problem, tile, index);
    const uint32_t row = formats::smaller(place.row, problem.n - 1);
    const formats::Weight& w = problem.w[place.weight];
    const auto pending = [row](const formats::ChannelValues& values) {
      return PendingFloat(values.array, row * values.stride, values.value);
    };
    const PendingFloat scale(w.scale, w.scale_index(tile.batch, {row, 0}), 1, deferred.scales);
    const PendingFloat bias(w.bias, row, 0);
    const PendingFloat out_scale = pending(problem.out_scale);
    const PendingFloat out_offset = pending(problem.out_offset);
    const float global_scale = device::load_global_scale(w.global_scale);
    const uint64_t matrix = uint64_t{w.batch_bytes == 0 ? 0 : tile.batch} * problem.weights() + place.weight;
    const float* sums = deferred.weight_sums;
    weight_sum.store(index, sums == nullptr ? 0 : device::load<float>(sums + matrix * problem.n + row));
    channel.store(index, {scale.get() * global_scale * w.multiplier, bias.get()});
    if (size_of(problem.out_dtype) != 1) return;
    output.store(index, {out_scale.get(), device::divide(1, out_scale.get()), out_offset.get()});
  }
};

// Four neighbouring channels of one token.
struct alignas(16) Quad {
  float value[4];

  NC_DEVICE void operator+=(const Quad& other) {
    NC_UNROLL
    for (int i = 0; i < 4; ++i) value[i] += other.value[i];
  }
};

template <Format F>
NC_DEVICE uint32_t encode_quad(const float (&v)[4]) {
  uint32_t nans = 0;
  uint32_t mask = 0;
  float numbers[4];
  NC_UNROLL
  for (int i = 0; i < 4; ++i) {
    const bool nan = formats::is_nan(v[i]);
    numbers[i] = nan ? 0 : v[i];
    mask |= nan ? 0xFFU << (8 * i) : 0;
    nans |= formats::encode(F, formats::float_of(formats::kNanBits)) << (8 * i);
  }
  return device::encode_bytes<F>(numbers[0], numbers[1], numbers[2], numbers[3]) | (nans & mask);
}

// Stores the first `count` values, at any address of an element.
NC_DEVICE void store_quad(DType dtype, std::byte* address, uint32_t count, const float (&v)[4]) {
  const auto join = [](uint32_t low, uint32_t high) { return low | uint64_t{high} << 32; };
  uint64_t bits = 0;
  switch (dtype) {
    case DType::fp32:
      NC_UNROLL
      for (uint32_t i = 0; i < 4; ++i) {
        if (i < count) device::store(address + 4 * i, v[i]);
      }
      return;
    case DType::bf16:
      bits = join(device::narrow_pair<DType::bf16>(v[0], v[1]), device::narrow_pair<DType::bf16>(v[2], v[3]));
      break;
    case DType::fp16:
      bits = join(device::narrow_pair<DType::fp16>(v[0], v[1]), device::narrow_pair<DType::fp16>(v[2], v[3]));
      break;
    case DType::e4m3: bits = encode_quad<Format::e4m3>(v); break;
    case DType::e4m3fnuz: bits = encode_quad<Format::e4m3fnuz>(v); break;
    case DType::e5m2: bits = encode_quad<Format::e5m2>(v); break;
    default: bits = encode_quad<Format::int8>(v); break;
  }
  device::store_bytes(address, 4 * size_of(dtype), count * size_of(dtype), bits);
}

// Writes a tile whose sums any thread can read, by sums(token, channel). `threads` threads share the work.
template <bool Shifted, int Tokens, int Channels, class Sums>
NC_DEVICE void write_tile(const formats::LinearProblem& problem, const Tile& tile,
                          Terms<Tokens, Channels>& terms, uint32_t thread, uint32_t threads, Sums sums) {
  const uint32_t width = problem.gated ? Channels / 2 : Channels;
  const uint32_t tokens = formats::smaller<uint32_t>(Tokens, problem.m - tile.token);
  NC_NO_UNROLL
  for (uint32_t index = 4 * thread; index < tokens * width; index += 4 * threads) {
    const uint32_t token = index / (Channels / 2) >> (problem.gated ? 0 : 1);
    const uint32_t channel = index & (width - 1);
    if (tile.channel + channel >= problem.n) continue;
    const auto biased = [&](uint32_t first) {
      Quad quad = sums(token, first);
      const Affine of_token = terms.token.load(token);
      NC_UNROLL
      for (int i = 0; i < 4; ++i)
        quad.value[i] = terms.template apply<Shifted>(quad.value[i], of_token, first + i);
      return quad;
    };
    Quad out = biased(channel);
    activate(problem.activation, out.value);
    if (problem.gated) {
      const Quad up = biased(channel + Channels / 2);
      NC_UNROLL
      for (int i = 0; i < 4; ++i) out.value[i] *= up.value[i];
    }
    const uint32_t size = size_of(problem.out_dtype);
    if (size == 1) {
      NC_UNROLL
      for (int i = 0; i < 4; ++i) out.value[i] = terms.output.load(channel + i).apply(out.value[i]);
    }
    const uint32_t column = tile.channel + channel;
    store_quad(problem.out_dtype,
               problem.out.at(tile.batch * problem.m + tile.token + token, uint64_t{column} * size),
               formats::smaller(4U, problem.n - column), out.value);
  }
}

}  // namespace narrowcast::kernels
