// Turns a static scale for each expert into one for each row, which the quantizers take. A block has a slot.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/kernels/experts/arguments.hpp"
#include "narrowcast/kernels/experts/slots.hpp"
#include "narrowcast/kernels/quantize/unaligned.hpp"

namespace narrowcast::kernels {

template <class Args>
NC_KERNEL void spread_scales(const Args args) {
  const problem::SpreadScales& problem = args.problem;
  const problem::SlotRows& slots = problem.slots;
  const auto slot = static_cast<uint32_t>(args.grid.first_block) + device::block_index();
  device::wait_for_inputs();
  const uint32_t expert = expert_of(slots.routing, slot);
  const uint32_t row = row_of_slot(slots, slot);
  if (expert == slots.routing.experts || row >= slots.limit) return;
  if (device::thread_index() == 0)
    device::store(problem.row_scales + row, device::load<float>(problem.expert_scales + expert));
  for (uint32_t half = 8 * device::thread_index(); half < problem.halves; half += 8 * device::block_size()) {
    const uint32_t count = formats::smaller(8U, problem.halves - half);
    store_words(problem.rows.at(row, uint64_t{half} * 2), count,
                load_halves(problem.x.at(slot / slots.k, uint64_t{half} * 2), count));
  }
}

}  // namespace narrowcast::kernels
