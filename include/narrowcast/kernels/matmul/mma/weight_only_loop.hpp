// The sums over K of 16-bit tokens and prepacked codes, which each lane decodes in its registers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "narrowcast/kernels/matmul/mma/ring.hpp"
#include "narrowcast/kernels/matmul/mma/staged_panels.hpp"
#include "narrowcast/kernels/matmul/weights/group_scales.hpp"

namespace narrowcast::kernels::mma {

template <class C>
class WeightOnlyLoop {
  using Atom = C::Atom;
  using Values = C::template Fragment<C::kType>;
  using Tokens = StagedRows<C, C::kTokens>;
  using Codes = StagedCodes<C>;
  using Decode = Decoder<C::kDecoding, C::kType>;
  static constexpr DecodingFacts kFacts = facts_of(C::kDecoding);
  static constexpr bool kTable = C::kDecoding == Decoding::table;
  static constexpr uint32_t kCodesAt = C::kLayout.codes_at;
  static constexpr uint32_t kScalesAt = C::kLayout.scales_at;
  static constexpr uint32_t kScaleBytes = C::kLayout.scale_bytes;
  using Scales = GroupScales<C::kDecoding, C::kType, C::kSliceColumns, kScaleBytes, false, C::kChannels>;

 public:
  NC_DEVICE explicit WeightOnlyLoop(const Work& work)
      : work_(work),
        has_offsets_(kFacts.offsets && work.problem.w[0].offset),
        tokens_(staged_tokens<C>(work)),
        codes_(work),
        scales_(work, work.problem.w[0].blockwise()),
        offsets_(work, has_offsets_) {}

  NC_DEVICE void start(std::byte* stage, uint32_t column) {
    codes_.start(stage + kCodesAt, column);
    scales_.start(stage + kScalesAt, column);
    if (has_offsets_) offsets_.start(stage + kScalesAt + kScaleBytes, column);
    tokens_.start(stage, column);
  }

  NC_DEVICE void finish(std::byte* stage) const {
    codes_.finish(stage + kCodesAt);
    scales_.finish(stage + kScalesAt);
    if (has_offsets_) offsets_.finish(stage + kScalesAt + kScaleBytes);
    tokens_.finish(stage);
  }

  NC_DEVICE void run(C::Accumulator& sums) { run(sums, std::make_integer_sequence<int, C::kAcross>()); }

  static NC_DEVICE float value_of(uint32_t sum) {
    return formats::float_of(sum) * (1 << Decode::kEpilogueExponent);
  }

 private:
  static NC_DEVICE uint32_t* table() {
    constexpr uint32_t kAt = C::kLayout.extra_at;
    return reinterpret_cast<uint32_t*>(device::shared_memory() + kAt);
  }

  template <int... Across>
  NC_DEVICE void run(C::Accumulator& sums, std::integer_sequence<int, Across...> /*each*/) {
    const problem::Operand& w = work_.problem.w[0];
    Scales scales[]{Scales(w, C::slice() * C::kSliceColumns, C::channel(Across) + 2 * Atom::line())...};
    if constexpr (kTable) {
      Decode::fill_table(table(), C::kThreads, w.format);
      run_as<ScaleMode::none>(sums, scales);
    } else if (C::kDecoding == Decoding::nvfp4 || scales[0].suits(ScaleMode::common)) {
      run_as<ScaleMode::common>(sums, scales);
    } else {
      run_as<ScaleMode::any>(sums, scales);
    }
  }

  template <ScaleMode M>
  NC_DEVICE void run_as(C::Accumulator& sums, Scales (&scales)[C::kAcross]) {
    uint32_t scale_at[C::kAcross];
    uint32_t offset_at[C::kAcross];
    NC_UNROLL
    for (int j = 0; j < C::kAcross; ++j) {
      scale_at[j] = kScalesAt + (M == ScaleMode::any ? 0 : scales[j].first_scale());
      offset_at[j] = kScalesAt + scales[j].first_offset();
    }
    run_ring<C>(*this, work_, [&](const std::byte* stage, uint32_t, auto refill) {
      NC_UNROLL
      for (int j = 0; j < C::kAcross; ++j)
        scales[j].template load<M>(stage + scale_at[j], stage + offset_at[j]);
      NC_UNROLL
      for (uint32_t column = 0; column < C::kSliceColumns; column += Codes::kColumns)
        add_slab<M>(sums, stage, scales, column, refill);
    });
  }

  template <ScaleMode M, class Refill>
  static NC_DEVICE void add_slab(C::Accumulator& sums, const std::byte* stage,
                                 const Scales (&scales)[C::kAcross], uint32_t first_column, Refill refill) {
    device::Words<4> codes[C::kAcross][Atom::kQuarters];
    NC_UNROLL
    for (int at = 0; at < C::kAcross * Atom::kQuarters; ++at) {
      const int j = at / Atom::kQuarters;
      codes[j][at % Atom::kQuarters] =
          Codes::load(stage + kCodesAt, C::channel(j), first_column, at % Atom::kQuarters);
    }
    NC_UNROLL
    for (int part = 0; part < int{Codes::kColumns / 32}; ++part) {
      const int column = static_cast<int>(first_column) + 32 * part;
      // With so many sums, the next part's loads would spill if they moved up.
      if constexpr (sizeof(sums) >= 128 * sizeof(float)) device::keep_load_order();
      Values w[C::kAcross][2];
      NC_UNROLL
      for (int j = 0; j < C::kAcross; ++j) decode<M>(codes[j], scales[j], column, w[j]);
      Tokens::for_each_down(stage, column / 32, [&](int i, const Values& tokens) {
        NC_UNROLL
        for (int j = 0; j < C::kAcross; ++j) Atom::multiply(sums[i][j], w[j], tokens);
      });
      refill(column / 32 + 1);
    }
  }

  // A quarter's pairs alternate between the two rows, and move on by eight columns.
  template <ScaleMode M>
  static NC_DEVICE void decode(const device::Words<4> (&codes)[Atom::kQuarters], const Scales& scales,
                               int column, Values (&w)[2]) {
    NC_UNROLL
    for (int at = 0; at < 8 * Atom::kQuarters; ++at) {
      const int quarter = at / 8;
      const int pair = at % 8;
      w[pair % 2].quarter[quarter].word[pair / 2] =
          scales.template weights<M>(codes[quarter], pair % 2, column + pair / 2 * 8, table());
    }
  }

  const Work& work_;
  bool has_offsets_;
  Tokens tokens_;
  Codes codes_;
  std::conditional_t<kTable, NoGroups, StagedGroups<C, &problem::Operand::scale>> scales_;
  std::conditional_t<kFacts.offsets, StagedGroups<C, &problem::Operand::offset>, NoGroups> offsets_;
};

}  // namespace narrowcast::kernels::mma
