// The epilogue of a tile whose sums lie in shared memory. It takes any output type, stride and alignment.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/encode.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/kernels/matmul/epilogue/scales.hpp"
#include "narrowcast/kernels/matmul/epilogue/value.hpp"

namespace narrowcast::kernels {

// Four neighbouring channels of one token.
struct alignas(16) Float4 {
  float value[4];

  NC_DEVICE void operator+=(const Float4& other) {
    NC_UNROLL
    for (int i = 0; i < 4; ++i) value[i] += other.value[i];
  }
};

template <Format F>
NC_DEVICE uint32_t encode_four(const float* v) {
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
NC_DEVICE device::Words<size_of(T)> round_four(const float* v) {
  using formats::bits_of;
  if constexpr (T == DType::fp32) {
    return {{bits_of(v[0]), bits_of(v[1]), bits_of(v[2]), bits_of(v[3])}};
  } else if constexpr (size_of(T) == 2) {
    return {{device::pack_halves<T>(v[0], v[1]), device::pack_halves<T>(v[2], v[3])}};
  } else {
    constexpr Format kFormat = formats::format_of(T);
    return {{encode_four<kFormat>(v)}};
  }
}

// A thread's part of a tile: the same four channels of several tokens.
struct OutputFragment {
  uint32_t channel;
  uint32_t first_token;
  uint32_t stride;  // between its tokens
  uint32_t end;     // of the tile's live tokens

  // Past the end it repeats the last token, so that only stores need a test.
  NC_DEVICE uint32_t token(int index) const {
    return formats::smaller(first_token + index * stride, end - 1);
  }
};

template <DType T, int N>
NC_DEVICE void store_fragment_as(const problem::Linear& problem, const Tile& tile,
                                 const OutputFragment& fragment, const float (&values)[N]) {
  constexpr uint32_t kSize = size_of(T);
  const uint32_t column = tile.channel + fragment.channel;
  const uint32_t count = formats::smaller(4U, problem.n - column);
  std::byte* first = problem.out.at(tile.output_row + fragment.first_token, uint64_t{column} * kSize);
  const bool whole =
      count == 4 && device::is_aligned(first, 4 * kSize) && problem.out.row_bytes % (4 * kSize) == 0;
  const auto each = [&](auto store) {
    NC_UNROLL
    for (int i = 0; i < N / 4; ++i) {
      if (fragment.first_token + i * fragment.stride < fragment.end)
        store(first + i * fragment.stride * problem.out.row_bytes, round_four<T>(values + 4 * i));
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

template <bool Codes, int N>
NC_DEVICE void store_fragment(const problem::Linear& problem, const Tile& tile,
                              const OutputFragment& fragment, const float (&values)[N]) {
  const DType dtype = problem.out_dtype;
  if (dtype == DType::bf16) return store_fragment_as<DType::bf16>(problem, tile, fragment, values);
  if (dtype == DType::fp16) return store_fragment_as<DType::fp16>(problem, tile, fragment, values);
  if (dtype == DType::fp32 || !Codes) return store_fragment_as<DType::fp32>(problem, tile, fragment, values);
  if (dtype == DType::e4m3) return store_fragment_as<DType::e4m3>(problem, tile, fragment, values);
  if (dtype == DType::e5m2) return store_fragment_as<DType::e5m2>(problem, tile, fragment, values);
  if (dtype == DType::int8) return store_fragment_as<DType::int8>(problem, tile, fragment, values);
  store_fragment_as<DType::e4m3fnuz>(problem, tile, fragment, values);
}

// read(fragment, channel, sums) gives the sums of four channels, for the fragment's next `Batch` tokens.
// `threads` threads share the work. With so few of them, it is the batch that hides latency. It writes the
// tile's rows from `first_token` on.
template <bool AddsOffset, int Batch, int Tokens, int Channels, bool Codes, class Read>
NC_DEVICE void write_tile(const problem::Linear& problem, const Tile& tile,
                          EpilogueScales<Tokens, Channels, Codes>& scales, uint32_t thread, uint32_t threads,
                          Read read, uint32_t first_token = 0) {
  const uint32_t halved = problem.gated ? 1 : 0;  // a gated tile has half as many columns of output
  OutputFragment fragment{.channel = 4 * thread % Channels & (Channels - 1) >> halved,
                          .first_token = first_token + (thread << halved) / (Channels / 4),
                          .stride = (threads << halved) / (Channels / 4),
                          .end = tile.rows};
  if (tile.channel + fragment.channel >= problem.n) return;
  const auto project = [&](auto up, float (&values)[4 * Batch]) {
    const uint32_t channel = fragment.channel + (decltype(up)::value ? Channels / 2 : 0);
    Float4 sums[Batch];
    read(fragment, channel, sums);
    NC_UNROLL
    for (int i = 0; i < 4 * Batch; ++i) {
      const ScaleAndOffset of_token = scales.token.load(fragment.token(i / 4));
      values[i] = scales.template apply<AddsOffset>(sums[i / 4].value[i % 4], of_token, channel + i % 4);
    }
  };
  NC_NO_UNROLL
  for (; fragment.first_token < fragment.end; fragment.first_token += Batch * fragment.stride) {
    float values[4 * Batch];
    finish_values<true, Codes>(problem, values, project,
                               [&](int i) { return scales.output.load(fragment.channel + i % 4); });
    store_fragment<Codes>(problem, tile, fragment, values);
  }
}

}  // namespace narrowcast::kernels
