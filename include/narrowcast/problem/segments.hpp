// Which rows of a grouped product belong to which expert. The arrays' values have not been checked.
#pragma once

#include <cstddef>
#include <cstdint>

namespace narrowcast::problem {

// Each slot's expert.
struct Routing {
  const std::byte* ids = nullptr;
  const int32_t* expert_map = nullptr;
  uint32_t id_bytes = 4;
  uint32_t id_limit = 0;  // the length of the map, or else `experts`
  uint32_t experts = 0;

  bool operator==(const Routing&) const = default;
};

struct Segments {
  const int32_t* starts = nullptr;
  const int32_t* counts = nullptr;
  const int32_t* sources = nullptr;
  // With ids, this takes the place of the arrays above: row r is slot r, and a segment of its own. One
  // token's slots need no sort.
  Routing slots{};
  uint32_t input_rows = 0;     // a source past these reads the last
  uint32_t expected_rows = 0;  // in all the segments, for the choice of kernel
  // The segments and weights were complete before the kernel ahead of this one began, so they may be read
  // while it runs.
  bool settled = false;

  bool operator==(const Segments&) const = default;
};

}  // namespace narrowcast::problem
