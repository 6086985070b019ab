// The one table of element formats. The checks, the reference, the kernels and Python all read it.
#pragma once

#include <cstdint>

#include "narrowcast/formats/bits.hpp"
#include "narrowcast/formats/minifloat.hpp"
#include "narrowcast/scheme.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast::formats {

enum class Encoding : uint8_t { minifloat, integer, hif8 };

struct FormatFacts {
  const char* name = nullptr;
  Encoding encoding = Encoding::minifloat;
  int bits = 8;
  DType storage = DType::uint8;  // the type of a tensor of its codes
  float highest = 0;             // the largest finite value
  float code_max = 0;            // what a block's amax is scaled to by default, if not to `highest`
  Minifloat minifloat{};
};

// The table is a switch, so that a Format without a row does not compile. A value outside the enumeration
// has no name.
NC_INLINE constexpr FormatFacts facts_of(Format format) {
  switch (format) {
    case Format::e4m3:
      return {.name = "e4m3", .storage = DType::e4m3, .highest = 448, .minifloat = Minifloat::e4m3()};
    case Format::e4m3fnuz:
      return {
          .name = "e4m3fnuz", .storage = DType::e4m3fnuz, .highest = 240, .minifloat = Minifloat::e4m3fnuz()};
    case Format::e5m2:
      return {.name = "e5m2", .storage = DType::e5m2, .highest = 57344, .minifloat = Minifloat::e5m2()};
    case Format::int8:
      return {.name = "int8", .encoding = Encoding::integer, .storage = DType::int8, .highest = 127};
    case Format::int4: return {.name = "int4", .encoding = Encoding::integer, .bits = 4, .highest = 7};
    case Format::e2m1: return {.name = "e2m1", .bits = 4, .highest = 6, .minifloat = Minifloat::e2m1()};
    case Format::hif8:  // 15 is its largest value with three mantissa bits
      return {.name = "hif8", .encoding = Encoding::hif8, .highest = 32768, .code_max = 15};
  }
  return {};
}

inline constexpr int kFormatCount = [] {
  int count = 0;
  while (facts_of(static_cast<Format>(count)).name != nullptr) ++count;
  return count;
}();

// A bit for each format that passes the test. A kernel asks this of a run-time format in two instructions,
// where reading the table would take a branch for each row.
template <class Test>
constexpr uint32_t formats_where(Test test) {
  uint32_t set = 0;
  for (int index = 0; index < kFormatCount; ++index)
    set |= test(facts_of(static_cast<Format>(index))) ? 1U << index : 0;
  return set;
}

NC_INLINE constexpr bool is_among(uint32_t set, Format format) {
  return (set >> static_cast<uint32_t>(format) % 32 & 1) != 0;
}

}  // namespace narrowcast::formats
