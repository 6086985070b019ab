#pragma once

#include <cstdint>

namespace narrowcast::kernels {

// A grid that is too large for one launch takes several, which differ in `first_block`.
struct Grid {
  uint64_t first_block = 0;
  uint64_t blocks = 0;
};

}  // namespace narrowcast::kernels
