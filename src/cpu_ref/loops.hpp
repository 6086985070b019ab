// What the reference's loops share: threads, the floating-point mode, and element access.
#pragma once

#include <algorithm>
#include <cfenv>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "narrowcast/context.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/formats/table.hpp"
#include "narrowcast/problem/operands.hpp"

namespace narrowcast::cpu_ref {

// Rows are worked on in runs that fit the stack. Even, so that no run splits a byte of two codes.
inline constexpr uint32_t kRun = 512;

// Rounds to nearest and keeps subnormals for a scope, whatever the thread was set to do.
class IeeeMode {
 public:
  IeeeMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~IeeeMode() { std::fesetenv(&saved_); }
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;

 private:
  std::fenv_t saved_{};
};

// Calls body(row) for each row, on the context's threads if there is enough work.
template <class Body>
void for_each_row(const Context& context, uint32_t rows, int64_t elements_per_row, Body body) {
  const auto range = [](int64_t begin, int64_t end, void* state) {
    const IeeeMode mode;
    for (int64_t row = begin; row < end; ++row) (*static_cast<Body*>(state))(static_cast<uint32_t>(row));
  };
  const int64_t grain = formats::ceil_div(32768, std::max<int64_t>(elements_per_row, 1));
  if (context.parallel_for != nullptr && rows > grain) {
    context.parallel_for(rows, grain, range, &body);
  } else {
    range(0, rows, &body);
  }
}

// Calls body with `value` as a compile-time constant, so that the loop inside holds no switch.
template <auto... Candidates, class T, class Body>
void with_constant(T value, Body body) {
  ((value == Candidates ? body(std::integral_constant<T, Candidates>()) : void()), ...);
}

template <class Body>
void with_format(Format format, Body body) {
  [&]<int... Index>(std::integer_sequence<int, Index...>) {
    with_constant<static_cast<Format>(Index)...>(format, body);
  }(std::make_integer_sequence<int, formats::kFormatCount>());
}

template <class T>
T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
void write(void* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

NC_INLINE uint32_t read_bits(const problem::Array& array, uint64_t index) {
  if (size_of(array.dtype) == 4) return read<uint32_t>(array.at(index));
  return size_of(array.dtype) == 2 ? read<uint16_t>(array.at(index)) : read<uint8_t>(array.at(index));
}

NC_INLINE void write_bits(const problem::Array& array, uint64_t index, uint32_t bits) {
  if (size_of(array.dtype) == 4) return write(array.at(index), bits);
  if (size_of(array.dtype) == 2) return write(array.at(index), static_cast<uint16_t>(bits));
  write(array.at(index), static_cast<uint8_t>(bits));
}

NC_INLINE float read_float(const problem::Array& array, uint64_t index) {
  return formats::to_float(array.dtype, read_bits(array, index));
}

inline float read_global_scale(const problem::Array& array) { return array ? read<float>(array.data) : 1.0F; }

// Zeroes the cells of a one-byte layout that hold no scale.
inline void write_padding(const problem::Array& scales, const formats::ScaleGrid& grid) {
  if (!formats::is_tiled(grid.layout)) return;
  for (uint32_t row = 0; row < grid.padded_rows; ++row) {
    for (uint32_t column = row < grid.rows ? grid.columns : 0; column < grid.padded_columns; ++column) {
      write_bits(scales, grid.offset({row, column}), 0);
    }
  }
}

}  // namespace narrowcast::cpu_ref
