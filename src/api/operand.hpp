// Checks one side of a product, and reduces it to what the back ends take.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "api/arguments.hpp"
#include "narrowcast/linear.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::api {

bool holds_values(const Factor& factor);
bool has_offset(const Factor& factor);
std::string describe(const Factor& factor);

// These count in a valid shape.
int64_t batch_count(Dims shape);
int64_t matrix_rows(const Dims& shape);

// The parts of a prepacked weight of a valid shape, in the order in which they lie.
struct PrepackedParts {
  formats::Panels panels;
  uint64_t words;
  uint64_t scales;
  DType scale_dtype;
  DType offset_dtype;      // int32 for zero points
  uint64_t global_scales;  // one for each matrix, where the scheme has two levels
  uint64_t row_exponents;  // one for each row of MXFP4

  PrepackedParts(const Dims& shape, const Scheme& scheme, DType float_offset);

  size_t scales_at() const { return 4 * words; }
  size_t offsets_at() const { return scales_at() + scales * size_of(scale_dtype); }
  size_t row_exponents_at() const {
    return offsets_at() + (offset_dtype == DType::none ? 0 : scales * size_of(offset_dtype));
  }
  size_t global_scale_at() const { return row_exponents_at() + row_exponents; }
  size_t bytes() const { return global_scale_at() + global_scales * sizeof(float); }
};

struct Role {
  PartNames names;
  bool weight = true;
  bool batched = false;  // its matrices are told apart, where it has several
  Access access = Access::read;
};

problem::Operand operand(Arguments& arguments, const Factor& factor, const Role& role);

}  // namespace narrowcast::api
