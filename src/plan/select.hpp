// Picks a kernel from the table, and sizes its grid.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/plan/instances.hpp"
#include "narrowcast/plan/plan.hpp"

namespace narrowcast::plan {

// While all threads are resident at once the time is latency, and the shortest thread wins. Past that it is
// bandwidth, and more elements for a thread mean fewer instructions for each.
inline bool fills_device(int64_t elements, const DeviceFacts& facts) {
  return elements > int64_t{8} * facts.multiprocessors * facts.threads_per_multiprocessor;
}

// The most elements that each access to `matrix` may cover, given that it is `columns` wide.
int aligned_width(const problem::Matrix& matrix, uint32_t rows, uint32_t columns, int element_bits);

// The entry with `wish`'s family and types that is nearest to its width and packs, and at most `max_width`
// wide; without one, the family's general kernel; without that, an entry of another family.
size_t select(Instance wish, int max_width, const Choices& choices);

// `wish`, or the forced number, in whole waves.
uint32_t block_threads(int64_t wish, const DeviceFacts& facts, const Choices& choices);

// Lays a launch's threads over `rows` rows of `slots_per_row` packs.
template <class Args>
void spread(Launch<Args>& launch, uint32_t rows, int64_t slots_per_row) {
  launch.args.slots_per_row = formats::IndexDivisor(static_cast<uint32_t>(slots_per_row));
  const int64_t per_block = int64_t{launch.threads} * kInstances[launch.instance].packs;
  launch.args.grid.blocks = formats::ceil_div(rows * slots_per_row, per_block);
}

}  // namespace narrowcast::plan
