// The scales and biases that a tile's epilogue reads, gathered in shared memory while the main loop runs.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/kernels/matmul/epilogue/value.hpp"
#include "narrowcast/kernels/matmul/tile.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::kernels {

// A load whose conversion to fp32 is put off, so that several loads can be in flight.
class PendingFloat {
 public:
  NC_DEVICE PendingFloat(const problem::Array& array, uint64_t index, float otherwise, bool wanted = true)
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

// What the main loop has left for the epilogue to apply.
struct LeftToEpilogue {
  bool scales = false;                 // those of each token and each channel
  const float* weight_sums = nullptr;  // [matrices, projections, N], which the activations' offset multiplies
  const float* token_sums = nullptr;   // or else [matrices, M], which the weights' offset multiplies
  float factor = 1;
  bool token_scales = false;  // even if the channels' are not
};

// Without `Codes`, the output holds floats, and no offset is left to apply.
template <int Tokens, int Channels, bool Codes = true>
struct alignas(16) EpilogueScales {
  device::Shared<ScaleAndBias, Channels> channel;
  device::Shared<ScaleAndOffset, Tokens> token;
  // A token's offset multiplies this. With `token_sums`, this is an offset, and that is a sum.
  device::Shared<float, Codes ? Channels : 1> weight_sum;
  device::Shared<OutputScale, Codes ? Channels : 1> output;

  // `threads` threads share the work. Rows past an edge repeat the last one. input_row(token) gives a live
  // token's row of the activations.
  template <class InputRow>
  NC_DEVICE void load(const problem::Linear& problem, const Tile& tile, const LeftToEpilogue& left,
                      uint32_t thread, uint32_t threads, InputRow input_row) {
    NC_NO_UNROLL
    for (uint32_t index = thread; index < Channels + Tokens; index += threads) {
      if (index < Channels) {
        load_channel(problem, tile, left, index);
      } else {
        const uint32_t of_token = index - Channels;
        token.store(of_token,
                    load_token(problem, tile, left, input_row(formats::smaller(of_token, tile.rows - 1))));
      }
    }
  }

  NC_DEVICE void load(const problem::Linear& problem, const Tile& tile, const LeftToEpilogue& left,
                      uint32_t thread, uint32_t threads) {
    load(problem, tile, left, thread, threads, [&](uint32_t index) { return tile.input_row + index; });
  }

  // `AddsOffset` is for a main loop that multiplied one side's codes without their offset.
  template <bool AddsOffset>
  NC_DEVICE float apply(float sum, const ScaleAndOffset& of_token, uint32_t channel_index) {
    if constexpr (AddsOffset) sum = fmaf(of_token.offset, weight_sum.load(channel_index), sum);
    return scaled_and_biased(sum, of_token.scale, channel.load(channel_index));
  }

 private:
  static NC_DEVICE ScaleAndOffset load_token(const problem::Linear& problem, const Tile& tile,
                                             const LeftToEpilogue& left, uint32_t row) {
    const problem::Operand& a = problem.a;
    const uint64_t at = a.scale_index(tile.input_matrix, {row, 0});
    const PendingFloat scale(a.scale, at, 1, left.scales || left.token_scales);
    const PendingFloat offset(a.offset, at, 0, left.weight_sums != nullptr);
    const float global_scale = device::load_global_scale(a.global_scale);
    if (left.token_sums != nullptr) {
      const uint64_t first = uint64_t{a.matrix_bytes == 0 ? 0 : tile.input_matrix} * problem.m;
      return {scale.get() * global_scale, device::load<float>(left.token_sums + first + row)};
    }
    return {scale.get() * global_scale, offset.get() * a.offset_sign()};
  }

  NC_DEVICE void load_channel(const problem::Linear& problem, const Tile& tile, const LeftToEpilogue& left,
                              uint32_t index) {
    const WeightRow place = WeightRow::of<Channels>(problem.gated, tile, index);
    const uint32_t row = formats::smaller(place.row, problem.n - 1);
    const problem::Weight& w = problem.w[place.projection];
    const auto pending = [row](const problem::ChannelValues& values) {
      return PendingFloat(values.array, row * values.stride, values.value, Codes);
    };
    const PendingFloat scale(w.scale, w.scale_index(tile.weight, {row, 0}), 1, left.scales);
    const PendingFloat bias(w.bias_of(tile.weight), row, 0);
    const PendingFloat out_scale = pending(problem.out_scale);
    const PendingFloat out_offset = pending(problem.out_offset);
    const float global_scale = device::load_global_scale(w.global_scale_of(tile.weight));
    const uint64_t matrix =
        uint64_t{w.matrix_bytes == 0 ? 0 : tile.weight} * problem.projections() + place.projection;
    const float* sums = left.weight_sums;
    const PendingFloat offset(w.offset, w.scale_index(tile.weight, {row, 0}), 0, left.token_sums != nullptr);
    if (Codes) {
      weight_sum.store(index, sums == nullptr ? offset.get() * w.offset_sign()
                                              : device::load<float>(sums + matrix * problem.n + row));
    }
    channel.store(index, {scale.get() * global_scale * w.multiplier * left.factor, bias.get()});
    if (!Codes || size_of(problem.out_dtype) != 1) return;
    output.store(index, {out_scale.get(), device::divide(1, out_scale.get()), out_offset.get()});
  }
};

}  // namespace narrowcast::kernels
