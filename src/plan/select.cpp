#include "plan/select.hpp"

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "narrowcast/device/isa.hpp"

namespace narrowcast::plan {

int aligned_width(const problem::Matrix& matrix, uint32_t rows, uint32_t columns, int element_bits) {
  const uint64_t offsets = reinterpret_cast<uintptr_t>(matrix.data) | (rows > 1 ? matrix.row_bytes : 0);
  for (const int width : {16, 8, 4}) {
    const int access = std::min(16, width * element_bits / 8);
    if (columns % width == 0 && offsets % access == 0) return width;
  }
  return 0;
}

size_t select(Instance wish, int max_width, const Choices& choices) {
  if (choices.width > 0) wish.width = choices.width;
  if (choices.packs > 0) wish.packs = choices.packs;
  constexpr int kGeneralDistance = INT_MAX - 1;
  static_assert(std::ranges::is_sorted(kInstances, {}, &Instance::family));
  size_t best = 0;
  int best_distance = INT_MAX;
  for (const Instance& entry : std::ranges::equal_range(kInstances, wish.family, {}, &Instance::family)) {
    int distance = kGeneralDistance;
    if (!entry.general()) {
      const bool same_types =
          entry.dtype == wish.dtype && entry.format == wish.format &&
          entry.scale_format == wish.scale_format && entry.output == wish.output &&
          (entry.input == wish.input || entry.input == with_any_options(wish.input)) &&
          (entry.group == wish.group || (entry.group == 0 && wish.family != Family::normalized));
      if (choices.general || !same_types || entry.width > max_width || (entry.flat && !wish.flat)) continue;
      // A pinned group size matters most. Then, elements in flight matter more than how they are split.
      distance = 1024 * static_cast<int>(entry.group != wish.group) +
                 8 * std::abs(entry.width * entry.packs - wish.width * wish.packs) +
                 4 * static_cast<int>(entry.width != wish.width) +
                 2 * static_cast<int>(entry.input != wish.input) + static_cast<int>(entry.flat != wish.flat);
    }
    if (distance < best_distance) {
      best = &entry - kInstances.data();
      best_distance = distance;
    }
  }
  return best;
}

uint32_t block_threads(int64_t wish, const DeviceFacts& facts, const Choices& choices) {
  const int64_t threads =
      std::clamp<int64_t>(choices.threads > 0 ? choices.threads : wish, 1, device::kMaxThreads);
  return static_cast<uint32_t>(formats::round_up(threads, facts.wave_size));
}

}  // namespace narrowcast::plan
