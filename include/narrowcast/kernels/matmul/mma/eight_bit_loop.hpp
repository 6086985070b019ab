// The sums over K of FP8 or int8 codes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/halves.hpp"
#include "narrowcast/kernels/matmul/mma/ring.hpp"
#include "narrowcast/kernels/matmul/mma/staged_rows.hpp"
#include "narrowcast/kernels/matmul/mma/step_scales.hpp"

namespace narrowcast::kernels::mma {

template <class C>
class EightBitLoop {
  using Atom = C::Atom;
  using Sums = device::Sums<Atom::kSums>;
  using Codes = C::template Fragment<C::kType>;
  using Tokens = StagedRows<C, C::kTokens>;
  using Weights = StagedRows<C, C::kChannels>;
  static constexpr uint32_t kCodesAt = C::kLayout.codes_at;
  static constexpr bool kIntegers = C::kType == DType::int8;

 public:
  NC_DEVICE explicit EightBitLoop(const Work& work)
      : work_(work), tokens_(staged_tokens<C>(work)), weights_(staged_weights<C>(work)) {}

  NC_DEVICE void start(std::byte* stage, uint32_t column) {
    weights_.start(stage + kCodesAt, column);
    tokens_.start(stage, column);
  }

  NC_DEVICE void finish(std::byte* stage) const {
    weights_.finish(stage + kCodesAt);
    tokens_.finish(stage);
  }

  NC_DEVICE void run(C::Accumulator& sums) {
    if constexpr (C::kLoop == Loop::int32) {
      run_ring<C>(*this, work_,
                  [&](const std::byte* stage, uint32_t, auto refill) { add_integers(sums, stage, refill); });
    } else {
      StepScales<C> scales(work_);
      run_ring<C>(*this, work_, [&](const std::byte* stage, uint32_t column, auto refill) {
        scales.start(column + C::kStepColumns);
        if (device::multiplies(C::kType)) {
          add_scaled<C::kType>(sums, stage, scales, column, refill);
        } else if constexpr (!kIntegers && C::kType != DType::e4m3fnuz) {
          add_scaled<DType::fp16>(sums, stage, scales, column, refill);
        }
        scales.finish();
      });
    }
  }

  static NC_DEVICE float value_of(uint32_t sum) {
    return C::kLoop == Loop::int32 ? static_cast<float>(static_cast<int32_t>(sum)) : formats::float_of(sum);
  }

 private:
  template <class Refill>
  static NC_DEVICE void add_integers(C::Accumulator& sums, const std::byte* stage, Refill refill) {
    NC_UNROLL
    for (int part = 0; part < int{C::kSliceColumns / 64}; ++part) {
      Codes w[C::kAcross][2];
      NC_UNROLL
      for (int j = 0; j < C::kAcross; ++j) Weights::load(stage + kCodesAt, C::channel(j), part, w[j]);
      Tokens::for_each_down(stage, part, [&](int i, const Codes& tokens) {
        NC_UNROLL
        for (int j = 0; j < C::kAcross; ++j) Atom::multiply(sums[i][j], w[j], tokens);
      });
      refill(part + 1);
    }
  }

  // A target without FP8 instructions multiplies in fp16, which holds every code. `half` picks the two codes
  // of each word.
  template <DType T>
  static NC_DEVICE auto as(const Codes& codes, [[maybe_unused]] int half) {
    if constexpr (T == C::kType) {
      return codes;
    } else {
      typename C::template Fragment<T> values;
      NC_UNROLL
      for (int i = 0; i < 4 * Atom::kQuarters; ++i) {
        const uint32_t word = codes.quarter[i / 4].word[i % 4];
        values.quarter[i / 4].word[i % 4] = C::kType == DType::e5m2
                                                ? device::select_bytes(word, 0x1404 + 0x2020 * half)
                                                : device::Halves<T>::of_e4m3(word, half).bits;
      }
      return values;
    }
  }

  // The sums of a slice's 128 columns. With zero points, products with a row of ones give each side's sums of
  // codes.
  struct Partial {
    Sums products[C::kDown][C::kAcross];
    Sums of_tokens[C::kDown];
    Sums of_channels[C::kAcross];
  };

  template <DType T>
  static NC_DEVICE void add_part(Partial& partial, const std::byte* stage, int part, int half) {
    using Values = C::template Fragment<T>;
    Values ones[2];
    NC_UNROLL
    for (int i = 0; i < 4 * Atom::kQuarters; ++i) ones[0].quarter[i / 4].word[i % 4] = 0x01010101;
    ones[1] = ones[0];
    Values w[C::kAcross][2];
    NC_UNROLL
    for (int j = 0; j < C::kAcross; ++j) {
      Codes codes[2];
      Weights::load(stage + kCodesAt, C::channel(j), part, codes);
      NC_UNROLL
      for (int odd = 0; odd < 2; ++odd) w[j][odd] = as<T>(codes[odd], half);
      if constexpr (kIntegers) Atom::multiply(partial.of_channels[j], w[j], ones[0]);
    }
    Tokens::for_each_down(stage, part, [&](int i, const Codes& codes) {
      const Values tokens = as<T>(codes, half);
      if constexpr (kIntegers) Atom::multiply(partial.of_tokens[i], ones, tokens);
      NC_UNROLL
      for (int j = 0; j < C::kAcross; ++j) Atom::multiply(partial.products[i][j], w[j], tokens);
    });
  }

  template <DType T, class Refill>
  NC_DEVICE void add_scaled(C::Accumulator& sums, const std::byte* stage, const StepScales<C>& scales,
                            uint32_t column, Refill refill) const {
    Partial partial{};
    NC_UNROLL
    for (int i = 0; i < 2 * size_of(T); ++i) {
      add_part<T>(partial, stage, i / size_of(T), i % size_of(T));
      refill(i + 1);
    }

    const auto number = [](uint32_t bits) {
      return kIntegers ? static_cast<float>(static_cast<int32_t>(bits)) : formats::float_of(bits);
    };
    column = formats::smaller(column + C::slice() * C::kSliceColumns, work_.end_column);
    const auto columns =
        static_cast<float>(formats::smaller(work_.end_column - column, uint32_t{C::kSliceColumns}));
    NC_UNROLL
    for (int at = 0; at < 2 * C::kAcross; ++at) {
      const int j = at / 2;
      const int odd = at % 2;
      const ScaleAndOffset w = scales.of_channel(C::channel(j) + 2 * Atom::line() + odd);
      const float w_sum = fmaf(w.offset, columns, number(partial.of_channels[j].channel[odd].word[0]));
      NC_UNROLL
      for (int token = 0; token < C::kDown * Atom::kSums; ++token) {
        const int i = token / Atom::kSums;
        const int own = token % Atom::kSums;
        const ScaleAndOffset a = scales.of_token(C::token(i) + Atom::token(own));
        float sum = number(partial.products[i][j].channel[odd].word[own]);
        if constexpr (kIntegers)
          sum = fmaf(a.offset, w_sum, fmaf(w.offset, number(partial.of_tokens[i].channel[0].word[own]), sum));
        uint32_t& total = sums[i][j].channel[odd].word[own];
        total = formats::bits_of(fmaf(sum * a.scale, w.scale, formats::float_of(total)));
      }
    }
  }

  const Work& work_;
  Tokens tokens_;
  Weights weights_;
};

}  // namespace narrowcast::kernels::mma
