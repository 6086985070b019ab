// From sums in shared memory to the output: scales, bias, activation, gate and rounding.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/encode.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/kernels/activation.hpp"
#include "narrowcast/kernels/linear/terms.hpp"

namespace narrowcast::kernels {

// Four neighbouring channels of one token.
struct alignas(16) Quad {
  float value[4];

  NC_DEVICE void operator+=(const Quad& other) {
    NC_UNROLL
    for (int i = 0; i < 4; ++i) value[i] += other.value[i];
  }
};

template <Format F>
NC_DEVICE uint32_t encode_quad(const float* v) {
  uint32_t nans = 0;
  float numbers[4];
  NC_UNROLL
  for (int i = 0; i < 4; ++i) {
    const bool nan = formats::is_nan(v[i]);
    numbers[i] = nan ? 0 : v[i];
    nans |= nan ? formats::encode(F, formats::float_of(formats::kNanBits)) << (8 * i) : 0;
  }
  return device::encode_bytes<F>(numbers[0], numbers[1], numbers[2], numbers[3]) | nans;
}

template <DType T>
NC_DEVICE device::Words<size_of(T)> narrow_quad(const float* v) {
  using formats::bits_of;
  if constexpr (T == DType::fp32) {
    return {{bits_of(v[0]), bits_of(v[1]), bits_of(v[2]), bits_of(v[3])}};
  } else if constexpr (size_of(T) == 2) {
    return {{device::narrow_pair<T>(v[0], v[1]), device::narrow_pair<T>(v[2], v[3])}};
  } else {
    return {{encode_quad<formats::format_of(T)>(v)}};
  }
}

// A thread's part of a tile: the same four channels of several tokens.
struct Strip {
  uint32_t channel;
  uint32_t first_token;
  uint32_t stride;  // between its tokens
  uint32_t end;     // of the tile's tokens

  // Past the end it repeats the last, so that only stores need a test.
  NC_DEVICE uint32_t token(int index) const {
    return formats::smaller(first_token + index * stride, end - 1);
  }
};

template <DType T, int N>
NC_DEVICE void store_strip_as(const formats::LinearProblem& problem, const Tile& tile, const Strip& strip,
                              const float (&values)[N]) {
  constexpr uint32_t kSize = size_of(T);
  const uint32_t column = tile.channel + strip.channel;
  const uint32_t count = formats::smaller(4U, problem.n - column);
  std::byte* first =
      problem.out.at(tile.batch * problem.m + tile.token + strip.first_token, uint64_t{column} * kSize);
  const bool whole =
      count == 4 && device::is_aligned(first, 4 * kSize) && problem.out.row_bytes % (4 * kSize) == 0;
  const auto each = [&](auto store) {
    NC_UNROLL
    for (int i = 0; i < N / 4; ++i) {
      if (strip.first_token + i * strip.stride < strip.end)
        store(first + i * strip.stride * problem.out.row_bytes, narrow_quad<T>(values + 4 * i));
    }
  };
  if (whole) return each([](std::byte* address, const auto& words) { device::store(address, words); });
  each([count](std::byte* address, const auto& words) {
    NC_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      if (i < count)
        device::store_bits(address + i * kSize, kSize, words.word[i * kSize / 4] >> (i * kSize % 4 * 8));
    }
  });
}

template <int N>
NC_DEVICE void store_strip(const formats::LinearProblem& problem, const Tile& tile, const Strip& strip,
                           const float (&values)[N]) {
  const DType dtype = problem.out_dtype;
  if (dtype == DType::bf16) return store_strip_as<DType::bf16>(problem, tile, strip, values);
  if (dtype == DType::fp16) return store_strip_as<DType::fp16>(problem, tile, strip, values);
  if (dtype == DType::fp32) return store_strip_as<DType::fp32>(problem, tile, strip, values);
  if (dtype == DType::e4m3) return store_strip_as<DType::e4m3>(problem, tile, strip, values);
  if (dtype == DType::e5m2) return store_strip_as<DType::e5m2>(problem, tile, strip, values);
  if (dtype == DType::int8) return store_strip_as<DType::int8>(problem, tile, strip, values);
  store_strip_as<DType::e4m3fnuz>(problem, tile, strip, values);
}

// Writes a tile whose sums any thread can read: read(strip, channel, quads) gives those of `Batch` tokens.
// `threads` threads share the work. With so few of them, it is the batch that hides latency.
template <bool Shifted, int Batch, int Tokens, int Channels, class Read>
NC_DEVICE void write_tile(const formats::LinearProblem& problem, const Tile& tile,
                          Terms<Tokens, Channels>& terms, uint32_t thread, uint32_t threads, Read read) {
  const uint32_t halved = problem.gated ? 1 : 0;
  Strip strip{4 * thread % Channels & (Channels - 1) >> halved, (thread << halved) / (Channels / 4),
              (threads << halved) / (Channels / 4),
              formats::smaller<uint32_t>(Tokens, problem.m - tile.token)};
  if (tile.channel + strip.channel >= problem.n) return;
  const auto visit_biased = [&](uint32_t channel, auto visit) {
    Quad sums[Batch];
    read(strip, channel, sums);
    NC_UNROLL
    for (int i = 0; i < 4 * Batch; ++i) {
      const Affine of_token = terms.token.load(strip.token(i / 4));
      visit(i, terms.template apply<Shifted>(sums[i / 4].value[i % 4], of_token, channel + i % 4));
    }
  };
  NC_NO_UNROLL
  for (; strip.first_token < strip.end; strip.first_token += Batch * strip.stride) {
    float out[4 * Batch];
    visit_biased(strip.channel, [&](int i, float value) { out[i] = value; });
    activate(problem.activation, out);
    if (problem.gated)
      visit_biased(strip.channel + Channels / 2, [&](int i, float value) { out[i] *= value; });
    if (size_of(problem.out_dtype) == 1) {
      NC_UNROLL
      for (int i = 0; i < 4 * Batch; ++i) out[i] = terms.output.load(strip.channel + i % 4).apply(out[i]);
    }
    store_strip(problem, tile, strip, out);
  }
}

}  // namespace narrowcast::kernels
