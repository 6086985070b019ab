// Copies tokens and scales to the sorted rows. A block has a slot.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/kernels/experts/arguments.hpp"
#include "narrowcast/kernels/experts/slots.hpp"
#include "narrowcast/kernels/quantize/unaligned.hpp"

namespace narrowcast::kernels {

template <class Args>
NC_KERNEL void spread_tokens(const Args args) {
  const problem::Spread& problem = args.problem;
  const problem::SlotRows& slots = problem.slots;
  const auto slot = static_cast<uint32_t>(args.grid.first_block) + device::block_index();
  device::wait_for_inputs();
  const uint32_t expert = expert_of(slots.routing, slot);
  const uint32_t row = row_of_slot(slots, slot);
  if (expert == slots.routing.experts || row >= slots.limit) return;
  const uint32_t token = slot / slots.k;
  for (uint32_t half = 8 * device::thread_index(); half < problem.halves; half += 8 * device::block_size()) {
    const uint32_t count = formats::smaller(8U, problem.halves - half);
    store_words(problem.rows.at(row, uint64_t{half} * 2), count,
                load_halves(problem.tokens.at(token, uint64_t{half} * 2), count));
  }
  const uint64_t width = problem.scales_per_row;
  const float* scales = problem.scales + (problem.scales_by_expert ? expert : token) * width;
  for (uint32_t i = device::thread_index(); i < width; i += device::block_size())
    device::store(problem.row_scales + row * width + i, device::load<float>(scales + i));
}

}  // namespace narrowcast::kernels
