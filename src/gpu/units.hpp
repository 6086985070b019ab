// A table of kernels is dealt out in turn to kUnits compilations of one source, which the build runs side by
// side. That source defines `kernel_in_unit<Table, NC_UNIT>`.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace narrowcast::gpu {

inline constexpr size_t kUnits = NC_UNITS;

struct Kernel {
  const void* handle = nullptr;  // null for one that this build leaves out
  uint32_t threads = 0;          // these two are zero where the plan chooses them
  uint32_t shared_bytes = 0;
};

template <class Table, size_t Unit>
Kernel kernel_in_unit(size_t position);

template <class Table>
Kernel kernel_at(size_t index) {
  constexpr auto kLookups = []<size_t... Unit>(std::index_sequence<Unit...>) {
    return std::array{&kernel_in_unit<Table, Unit>...};
  }(std::make_index_sequence<kUnits>());
  return kLookups[index % kUnits](index / kUnits);
}

// Instantiates `Compile::kernel<Index>()` for this unit's share of a table of `Size` entries.
template <class Compile, size_t Size, size_t Unit, size_t Units = kUnits>
Kernel compile_unit(size_t position) {
  // NOLINTNEXTLINE(*-static-initializers): only host code, with thread-safe statics, calls this
  static const auto kernels = []<size_t... Position>(std::index_sequence<Position...>) {
    return std::array{Compile::template kernel<Position * Units + Unit>()...};
  }(std::make_index_sequence<(Size - Unit + Units - 1) / Units>());
  return kernels[position];
}

// A sample build only shows that the kernels compile well, so it takes just enough of them to cover each
// value of each key. Other builds take all.
template <class Table, class... Key>
constexpr bool is_built([[maybe_unused]] const Table& table, [[maybe_unused]] size_t index,
                        [[maybe_unused]] Key... keys) {
#ifdef NC_SAMPLE
  const auto is_first_of_its_kind = [&](auto key) {
    size_t first = 0;
    while (key(table[first]) != key(table[index])) ++first;
    return first == index;
  };
  return (is_first_of_its_kind(keys) || ...);
#else
  return true;
#endif
}

}  // namespace narrowcast::gpu
