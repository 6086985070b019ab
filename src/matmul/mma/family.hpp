// The family for every GPU with matrix instructions. Its plans are named "mma", and their last number counts
// the blocks that split K.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "matmul/family.hpp"
#include "narrowcast/kernels/matmul/mma/policy.hpp"
#include "narrowcast/plan/table.hpp"

namespace narrowcast::matmul::mma {

using device::MatrixUnit;
using kernels::Decoding;
using kernels::mma::Kind;
using kernels::mma::Loop;
using kernels::mma::Shape;

extern const Family kFamily;

// Each target gives a kernel the shape that its own policy has in that slot.
struct Instance {
  Kind kind;
  size_t slot;

  constexpr Shape shape_on(MatrixUnit unit) const { return shape_of(unit, kind, slot); }
};

inline constexpr auto kInstances = plan::make_table<Instance>([](auto add) {
  const auto add_shapes = [&](Kind kind) {
    for (size_t slot = 0; slot < kernels::mma::kShapes; ++slot) {
      const Instance each{kind, slot};
      if (each.shape_on(MatrixUnit::mma_sync).tokens + each.shape_on(MatrixUnit::mfma).tokens > 0) add(each);
    }
  };
  add_shapes({Loop::int32, DType::int8});
  for (const DType type : {DType::int8, DType::e4m3, DType::e5m2, DType::e4m3fnuz})
    add_shapes({Loop::scaled, type});
  for (const Decoding decoding :
       {Decoding::int4, Decoding::int8, Decoding::e4m3, Decoding::e2m1, Decoding::nvfp4, Decoding::table}) {
    for (const DType type : {DType::bf16, DType::fp16}) add_shapes({Loop::weight_only, type, decoding});
  }
});

Kind kind_of(const problem::Linear& problem);
MatrixUnit matrix_unit_of(const DeviceFacts& facts);

// As kernels::decoding_for, with this family's table for the one-byte floats.
Decoding decoding_for(Format format, int group, DType scale, bool has_offset);

// The columns of K that each of a tile's blocks takes.
uint32_t split_columns(const problem::Linear& problem, const Shape& shape, int splits);

void add_candidates(const problem::Linear& problem, const DeviceFacts& facts, std::vector<Candidate>& all);

const char* why_not(const problem::Linear& problem, const DeviceFacts& facts);

// instantiate.cpp defines these, or absent.cpp in a build without a GPU compiler.
const void* kernel(size_t instance);
const void* reduce_kernel();

}  // namespace narrowcast::matmul::mma
