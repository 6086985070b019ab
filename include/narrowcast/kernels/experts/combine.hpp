// Adds each token's rows, weighted, in the order of its slots.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/kernels/experts/arguments.hpp"
#include "narrowcast/kernels/experts/slots.hpp"

namespace narrowcast::kernels {

// For 16-bit rows and output of type T, which are whole 16-byte vectors.
template <DType T>
NC_DEVICE void combine_vector(const problem::Combine& problem, uint32_t token, uint32_t column) {
  constexpr uint32_t kInFlight = 8;
  const problem::SlotRows& slots = problem.slots;
  const problem::Array weights{problem.weights.row(token), problem.weights_dtype};
  float sums[kCombineWidth]{};
  NC_NO_UNROLL
  for (uint32_t first = 0; first < slots.k; first += kInFlight) {
    uint32_t rows[kInFlight];
    NC_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i)
      rows[i] = first + i < slots.k ? row_of_slot(slots, token * slots.k + first + i) : slots.limit;
    // A skipped slot adds +0, which changes no sum that began at +0.
    device::Words<4> vectors[kInFlight]{};
    uint32_t weight_bits[kInFlight]{};
    NC_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i) {
      if (rows[i] >= slots.limit) continue;
      vectors[i] = device::load<device::Words<4>>(problem.rows.at(rows[i], uint64_t{column} * 2));
      weight_bits[i] = device::load_element(weights, first + i);
    }
    NC_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i) {
      const float weight = weights.dtype == DType::fp32
                               ? formats::float_of(weight_bits[i])
                               : device::widen_pair(weights.dtype, weight_bits[i]).low;
      NC_UNROLL
      for (uint32_t pair = 0; pair < 4; ++pair) {
        const auto [low, high] = device::widen_pair(T, vectors[i].word[pair]);
        sums[2 * pair] += weight * low;
        sums[2 * pair + 1] += weight * high;
      }
    }
  }
  device::Words<4> words{};
  NC_UNROLL
  for (uint32_t pair = 0; pair < 4; ++pair)
    words.word[pair] = device::pack_halves<T>(sums[2 * pair], sums[2 * pair + 1]);
  device::store(problem.out.at(token, uint64_t{column} * 2), words);
}

NC_DEVICE void combine_element(const problem::Combine& problem, uint32_t token, uint32_t column) {
  const problem::SlotRows& slots = problem.slots;
  float sum = 0;
  for (uint32_t slot = 0; slot < slots.k; ++slot) {
    const uint32_t row = row_of_slot(slots, token * slots.k + slot);
    if (row >= slots.limit) continue;
    sum += device::load_float({problem.weights.row(token), problem.weights_dtype}, slot) *
           device::load_float({problem.rows.row(row), problem.rows_dtype}, column);
  }
  device::store_element({problem.out.row(token), problem.out_dtype}, column,
                        formats::from_float(problem.out_dtype, sum));
}

// With DType::none, a thread has one value of any type and alignment.
template <DType T>
NC_KERNEL_OF(kCombineThreads, 1)
void combine_rows(NC_IN_PLACE const CombineArgs args) {
  const uint64_t thread =
      (args.grid.first_block + device::block_index()) * kCombineThreads + device::thread_index();
  const auto [token, part] = args.threads_per_token.divide(thread);
  device::wait_for_inputs();
  if (token >= args.problem.slots.tokens) return;
  if constexpr (T == DType::none) {
    combine_element(args.problem, token, part);
  } else {
    combine_vector<T>(args.problem, token, part * kCombineWidth);
  }
}

}  // namespace narrowcast::kernels
