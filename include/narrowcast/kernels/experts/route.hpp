// Chooses each token's experts. A block is one wave, and has one token.
#pragma once

#include <cstdint>
#include <numbers>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/device/reduce.hpp"
#include "narrowcast/kernels/experts/arguments.hpp"

namespace narrowcast::kernels {

// A key is an integer that orders as its float does. NaN is below every number, and kNoKey below that.
inline constexpr uint32_t kNoKey = 0;

NC_DEVICE uint32_t key_of(float value) {
  if (formats::is_nan(value)) return kNoKey + 1;
  const uint32_t magnitude = formats::magnitude_bits(value);
  return value < 0 ? formats::kSignBit - magnitude : formats::kSignBit + magnitude;
}

NC_DEVICE float value_of_key(uint32_t key) {
  return formats::float_of(key < formats::kSignBit ? formats::kSignBit | (formats::kSignBit - key)
                                                   : key - formats::kSignBit);
}

// An expert or a group. The default comes before all.
struct Ranked {
  uint32_t key = UINT32_MAX;
  uint32_t index = 0;

  NC_DEVICE bool comes_after(const Ranked& other) const {
    return (uint64_t{key} << 32 | ~index) < (uint64_t{other.key} << 32 | ~other.index);
  }
};

// The best of the entries from `first` to `end` that come after `last`. Every lane must call.
template <uint32_t InFlight, class Keys>
NC_DEVICE Ranked next_best(Keys& keys, uint32_t first, uint32_t end, const Ranked& last) {
  const uint32_t lanes = device::isa().wave_size;
  Ranked best{kNoKey};
  NC_NO_UNROLL
  for (; first < end; first += InFlight * lanes) {
    NC_UNROLL
    for (uint32_t i = 0; i < InFlight; ++i) {
      const uint32_t index = formats::smaller(first + i * lanes + device::lane_index(), end - 1);
      const Ranked entry{keys.load(index), index};
      const uint32_t key = entry.comes_after(last) ? entry.key : kNoKey;
      best.index = key > best.key ? index : best.index;
      best.key = formats::larger(key, best.key);
    }
  }
  const uint32_t key = device::wave_max(best.key);
  return {key, ~device::wave_max(best.key == key ? ~best.index : 0)};
}

class TokenRouter {
  static constexpr uint32_t kInFlight = 4;

 public:
  struct Storage {
    device::Shared<uint32_t, kMaxRoutedExperts> experts;
    device::Shared<uint32_t, kMaxExpertGroups> groups;
  };

  NC_DEVICE TokenRouter(const problem::Route& problem, uint32_t token, Storage& keys)
      : problem_(problem), token_(token), keys_(keys) {}

  NC_DEVICE void run() {
    rank_experts();
    if (problem_.top_groups < problem_.groups) drop_groups();
    choose();
  }

 private:
  template <class Body>
  NC_DEVICE void for_each_expert(Body body) const {
    for (uint32_t expert = lane_; expert < problem_.experts; expert += device::isa().wave_size) body(expert);
  }

  // Calls body(expert, its float of the array) for each of this lane's experts.
  template <class Body>
  NC_DEVICE void for_each_of(const problem::Array& array, Body body) const {
    const uint32_t lanes = device::isa().wave_size;
    NC_NO_UNROLL
    for (uint32_t first = lane_; first < problem_.experts; first += 2 * kInFlight * lanes) {
      const device::PendingFloats<2 * kInFlight> values(
          array, true, 0, [&](int i) { return formats::smaller(first + i * lanes, problem_.experts - 1); });
      NC_UNROLL
      for (uint32_t i = 0; i < 2 * kInFlight; ++i) {
        if (first + i * lanes < problem_.experts) body(first + i * lanes, values.get(i));
      }
    }
  }

  NC_DEVICE problem::Array logits() const { return {problem_.logits.row(token_), problem_.dtype}; }

  static NC_DEVICE float exp(float x) { return device::rough_exp2(x * std::numbers::log2e_v<float>); }

  NC_DEVICE float score(float x) const {
    if (problem_.score == RouterScore::sigmoid) return device::rough_reciprocal(1 + exp(-x));
    return exp(x - largest_) * over_sum_;
  }

  // Both scores rise with the logit, so without a bias the logits rank the experts, and no rounding can.
  NC_DEVICE void rank_experts() {
    uint32_t largest = kNoKey;
    for_each_of(logits(), [&](uint32_t expert, float logit) {
      const uint32_t key = key_of(logit);
      keys_.experts.store(expert, key);
      largest = formats::larger(largest, key);
    });
    const auto ranked_logit = [&](uint32_t expert) { return value_of_key(keys_.experts.load(expert)); };
    if (problem_.score == RouterScore::softmax) {
      largest_ = value_of_key(device::wave_max(largest));
      float sum = 0;
      for_each_expert([&](uint32_t expert) { sum += exp(ranked_logit(expert) - largest_); });
      over_sum_ = device::divide(1, device::lanes_sum(sum, device::isa().wave_size));
    }
    if (problem_.bias) {
      for_each_of(problem_.bias, [&](uint32_t expert, float bias) {
        keys_.experts.store(expert, key_of(score(ranked_logit(expert)) + bias));
      });
    }
    device::barrier();
  }

  NC_DEVICE void drop_groups() {
    const uint32_t size = problem_.experts / problem_.groups;
    for (uint32_t group = 0; group < problem_.groups; ++group) {
      Ranked best = next_best<1>(keys_.experts, group * size, (group + 1) * size, {});
      if (problem_.bias && size > 1) {
        const Ranked second = next_best<1>(keys_.experts, group * size, (group + 1) * size, best);
        best.key = key_of(value_of_key(best.key) + value_of_key(second.key));
      }
      if (lane_ == 0) keys_.groups.store(group, best.key);
    }
    device::barrier();
    Ranked last;
    for (uint32_t i = 0; i < problem_.top_groups; ++i)
      last = next_best<1>(keys_.groups, 0, problem_.groups, last);
    for_each_expert([&](uint32_t expert) {
      const uint32_t group = expert / size;
      if (Ranked{keys_.groups.load(group), group}.comes_after(last)) keys_.experts.store(expert, kNoKey);
    });
    device::barrier();
  }

  // A lane has one slot of each wave's worth. All but its last weight wait in the output until their sum is
  // known.
  NC_DEVICE void choose() {
    const uint32_t lanes = device::isa().wave_size;
    auto* ids = reinterpret_cast<uint32_t*>(problem_.ids.row(token_));
    auto* weights = reinterpret_cast<float*>(problem_.weights.row(token_));
    Ranked last;
    uint32_t own = 0;
    float weight = 0;
    float sum = 0;
    for (uint32_t first = 0; first < problem_.k; first += lanes) {
      const uint32_t count = formats::smaller(lanes, problem_.k - first);
      for (uint32_t i = 0; i < count; ++i) {
        last = next_best<kInFlight>(keys_.experts, 0, problem_.experts, last);
        if (i == lane_) own = last.index;
      }
      if (lane_ >= count) continue;
      weight = score(device::load_float(logits(), own));
      sum += weight;
      device::store(ids + first + lane_, own);
      if (first + lanes + lane_ < problem_.k) device::store(weights + first + lane_, weight);
    }
    sum = device::lanes_sum(sum, lanes) + problem::kWeightSumFloor;
    for (uint32_t slot = lane_; slot < problem_.k; slot += lanes) {
      const float own_weight = slot + lanes < problem_.k ? device::load<float>(weights + slot) : weight;
      device::store(weights + slot,
                    (problem_.renormalize ? device::divide(own_weight, sum) : own_weight) * problem_.scale);
    }
  }

  const problem::Route& problem_;
  uint32_t token_;
  Storage& keys_;
  uint32_t lane_ = device::lane_index();
  float largest_ = 0;  // these two are softmax's
  float over_sum_ = 1;
};

template <class Args>
NC_KERNEL_OF(64, 1)
void route_tokens(NC_IN_PLACE const Args args) {
  NC_SHARED TokenRouter::Storage keys;  // NOLINT(*-static-initializers): shared memory has none
  device::wait_for_inputs();
  TokenRouter(args.problem, static_cast<uint32_t>(args.grid.first_block) + device::block_index(), keys).run();
}

}  // namespace narrowcast::kernels
