// The scales and biases that stand between a tile's sums and its output.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/formats/linear_problem.hpp"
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
  float factor = 1;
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
    channel.store(index, {scale.get() * global_scale * w.multiplier * deferred.factor, bias.get()});
    if (size_of(problem.out_dtype) != 1) return;
    output.store(index, {out_scale.get(), device::divide(1, out_scale.get()), out_offset.get()});
  }
};

}  // namespace narrowcast::kernels
