#pragma once

#include <array>
#include <cstddef>

namespace narrowcast::plan {

// An array of all that `list` passes to its argument, made at compile time.
template <class Entry, class List>
constexpr auto make_table(List list) {
  constexpr size_t kCount = [] {
    size_t count = 0;
    List{}([&count](const Entry&) { ++count; });
    return count;
  }();
  std::array<Entry, kCount> table{};
  size_t next = 0;
  list([&](const Entry& entry) { table[next++] = entry; });
  return table;
}

}  // namespace narrowcast::plan
