// Sends each row of a quantizer's input to a row of a larger output, such as a paged KV cache.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/problem/operands.hpp"

namespace narrowcast::problem {

// Rows at up to three strides, as a cache's heads, tokens and pages are. The first is the matrix's own.
struct Pages {
  formats::IndexDivisor rows_per_run{};
  formats::IndexDivisor runs_per_page{};
  int64_t run_bytes = 0;
  int64_t page_bytes = 0;

  NC_INLINE constexpr std::byte* row_of(const Matrix& matrix, uint32_t index) const {
    const auto [runs, row] = rows_per_run.divide(index);
    const auto [page, run] = runs_per_page.divide(runs);
    return matrix.row(row) + (run * run_bytes + page * page_bytes);
  }
};

inline constexpr uint32_t kNoRow = UINT32_MAX;

// Absent when `slot_bytes` is 0. A slot is `rows_per_slot` neighbouring rows, in both tensors.
struct Scatter {
  const std::byte* slots = nullptr;
  uint32_t slot_bytes = 0;
  uint32_t slot_count = 0;  // of the output
  formats::IndexDivisor rows_per_slot{};
  Pages codes{};

  NC_INLINE constexpr explicit operator bool() const { return slot_bytes != 0; }

  // load(address, bytes) reads an unsigned integer, so a negative slot is out of range too.
  template <class Load>
  NC_INLINE constexpr uint32_t destination(uint32_t row, Load load) const {
    const auto [index, inside] = rows_per_slot.divide(row);
    const uint64_t slot = load(slots + uint64_t{index} * slot_bytes, slot_bytes);
    return slot < slot_count ? static_cast<uint32_t>(slot) * rows_per_slot.value() + inside : kNoRow;
  }
};

}  // namespace narrowcast::problem
