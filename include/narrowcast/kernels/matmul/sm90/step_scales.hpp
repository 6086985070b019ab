// Block scales that come with the operands, so that a consumer waits at no barrier of theirs. Each step has a
// slot in a ring. The loaders fill kScaleSteps slots at a time, so that a row's scales come a sector at a
// time.
#pragma once

#include <cstdint>

#include "narrowcast/kernels/matmul/sm90/consumer.hpp"

namespace narrowcast::kernels::sm90 {

template <int Tokens>
struct alignas(16) ScaleSlot {
  float tokens[Tokens];
  float halves[2];  // of the tile's channels
  // The padding also puts neighbouring slots four banks apart.
};

// When the loaders get a stage, only the steps in the other stages are unfinished.
constexpr int scale_slots(int stages) { return kScaleSteps + stages - 1; }

// What a consumer multiplies one step's sums by.
template <class C>
class StepScales {
  using Slot = ScaleSlot<C::kTokens>;
  static constexpr int kTokenScales = C::kSplitK ? C::kTokens / 4 : 2;

 public:
  NC_DEVICE StepScales(C::Storage& storage, const Args& /*args*/, const AccumulatorLayout<C>& layout)
      : storage_(storage), layout_(layout), token_(C::kSplitK ? layout.column(0) : layout.row(0, 0)) {}

  // This runs while the step's first MMA does.
  NC_DEVICE void begin_step() {
    const Slot& slot = storage_.scales[slot_];
    NC_UNROLL
    for (int chunk = 0; chunk < C::kChunks; ++chunk) {
      const float of_weight = slot.halves[C::kSplitK ? layout_.warp / 4 : chunk];
      NC_UNROLL
      for (int i = 0; i < kTokenScales; ++i) {
        products_[chunk][i] = of_weight * slot.tokens[token_ + (C::kSplitK ? i / 2 * 8 + i % 2 : i * 8)];
        device::compute_now(products_[chunk][i]);
      }
    }
    skip_step();
  }

  NC_DEVICE void skip_step() { slot_ = slot_ + 1 == scale_slots(C::kStages) ? 0 : slot_ + 1; }

  NC_DEVICE float add(float total, float sum, int chunk, int i) const {
    return fmaf(sum, products_[chunk][C::kSplitK ? i / 4 * 2 + i % 2 : i / 2 % 2], total);
  }

 private:
  C::Storage& storage_;
  AccumulatorLayout<C> layout_;
  uint32_t token_;
  uint32_t slot_ = 0;
  float products_[C::kChunks][kTokenScales]{};
};

}  // namespace narrowcast::kernels::sm90
