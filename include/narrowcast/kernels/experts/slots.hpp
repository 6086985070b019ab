// Reads a slot's expert and its row. Any value in memory gives one that is in range, or a skip.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/problem/experts.hpp"

namespace narrowcast::kernels {

// The two halves of `expert_of`, so that a caller can have several loads in flight. A negative id is huge.
NC_DEVICE uint64_t load_id(const problem::Routing& routing, uint32_t slot) {
  if (routing.id_bytes == 8) return device::load<uint64_t>(routing.ids + uint64_t{slot} * 8);
  return device::load<uint32_t>(routing.ids + uint64_t{slot} * 4);
}

NC_DEVICE uint32_t expert_with_id(const problem::Routing& routing, uint64_t id) {
  if (id >= routing.id_limit) return routing.experts;
  if (routing.expert_map == nullptr) return static_cast<uint32_t>(id);
  return formats::smaller(device::load<uint32_t>(routing.expert_map + id), routing.experts);
}

// `routing.experts` for a slot that is skipped.
NC_DEVICE uint32_t expert_of(const problem::Routing& routing, uint32_t slot) {
  return expert_with_id(routing, load_id(routing, slot));
}

// `slots.limit` or more for a slot that is skipped.
NC_DEVICE uint32_t row_of_slot(const problem::SlotRows& slots, uint32_t slot) {
  if (slots.rows != nullptr) return device::load<uint32_t>(slots.rows + slot);
  return expert_of(slots.routing, slot) < slots.routing.experts ? slot : slots.limit;
}

}  // namespace narrowcast::kernels
