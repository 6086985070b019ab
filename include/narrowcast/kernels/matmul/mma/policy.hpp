// The shapes of the mma kernels for each matrix unit. This header needs no GPU
// compiler.
#pragma once

#include <cstddef>

#include "narrowcast/device/isa.hpp"
#include "narrowcast/kernels/matmul/mma/arguments.hpp"

namespace narrowcast::kernels::mma {

inline constexpr size_t kShapes = 9;

// The first shapes cover every M by themselves, and are all that rare formats get.
inline constexpr size_t kBasicShapes = 3;

struct Policy {
  Shape int32[kShapes];
  Shape scaled[kShapes];
  Shape weight_only[kShapes];

  constexpr Shape shape(Loop loop, size_t slot) const {
    if (loop == Loop::weight_only) return weight_only[slot];
    return loop == Loop::int32 ? int32[slot] : scaled[slot];
  }
};

// clang-format off
//   tile       wave     slices, and    stages  resident  refill
//                       their columns                    after
inline constexpr Policy kMmaSync{
    .int32 = {
    { 16,  32,  16, 32,  8,  64,        4,      2,        1},
    { 32,  32,  32, 32,  4,  64,        6,      2,        1},
    {128, 128,  64, 64,  1,  64,        4,      2,        1},
    {  8,  32,   8, 32,  8,  64,        4,      2,        1},
    { 16, 128,  16, 32,  1, 128,        4,      3,        0},
    { 64,  64,  32, 32,  2, 128,        3,      2,        0},
    { 64, 128,  64, 64,  2,  64,        4,      2,        0}},
    .scaled = {
    { 16,  32,  16, 16,  4, 128,        3,      2,        1},
    { 32,  64,  32, 16,  2, 128,        3,      2,        1},
    { 64,  64,  32, 32,  1, 128,        3,      2,        1},
    { 16, 128,  16, 32,  1, 128,        3,      3,        1}},
    .weight_only = {
    { 16,  32,  16, 16,  4, 128,        3,      2,        1},
    { 32,  64,  32, 16,  2, 128,        3,      2,        0},
    {128, 128, 128, 32,  1,  64,        4,      2,        2},
    {  8,  32,   8, 16,  8, 128,        2,      1,        0},
    {  8,  64,   8, 16,  2, 128,        4,      2,        1},
    { 16, 128,  16, 32,  1, 128,        3,      3,        1},
    { 32, 128,  32, 32,  1,  64,        5,      3,        1},
    { 64,  64,  64, 32,  2, 128,        2,      2,        1},
    { 64, 128,  64, 32,  1, 128,        3,      2,        1}}};

inline constexpr Policy kMfma{
    .int32 = {
    { 16,  32,  16, 32,  4, 128,        2},
    { 64, 128,  64, 32,  1, 128,        2},
    {128, 128,  64, 64,  1,  64,        2},
    { 16, 128,  16, 32,  1, 128,        2}},
    .scaled = {
    { 16,  32,  16, 32,  4, 128,        2},
    { 64, 128,  64, 32,  1, 128,        2},
    { 16, 128,  16, 32,  1, 128,        2}},
    .weight_only = {
    { 16,  64,  16, 32,  2, 128,        2},
    { 64, 128,  64, 32,  1,  64,        2},
    {128, 128, 128, 32,  1,  64,        2}}};

inline constexpr Policy kWmma{
    .int32 = {
    { 16,  64,  16, 32,  4,  64,        2},
    { 64, 128,  32, 32,  1, 128,        2},
    {128, 128,  64, 32,  1,  64,        2}},
    .scaled = {
    { 16,  64,  16, 32,  2, 128,        2},
    { 64, 128,  32, 32,  1, 128,        2}},
    .weight_only = {
    { 16,  64,  16, 32,  4,  64,        2},
    { 32, 128,  32, 32,  2,  64,        2},
    { 64, 128,  32, 32,  1,  64,        2}}};
// clang-format on

// All that a block takes: what its launch allocates, and the epilogue's scales.
constexpr size_t shared_bytes_of(Kind kind, const Shape& shape) {
  const size_t for_each_channel = kind.loop == Loop::weight_only ? 8 : 28;
  return SharedLayout(kind, shape).bytes + for_each_channel * shape.channels + size_t{8} * shape.tokens + 128;
}

// What a block may have on every card with that unit. Wider codes get fewer stages to fit in it.
constexpr size_t most_shared_bytes(device::MatrixUnit unit) {
  return (unit == device::MatrixUnit::mma_sync ? 99 : 64) << 10;
}

constexpr const Policy& policy_of(device::MatrixUnit unit) {
  if (unit == device::MatrixUnit::mma_sync) return kMmaSync;
  return unit == device::MatrixUnit::mfma ? kMfma : kWmma;
}

constexpr Shape shape_of(device::MatrixUnit unit, Kind kind, size_t slot) {
  using enum device::MatrixUnit;
  if (unit == none || (kind.type == DType::e4m3fnuz && unit != mfma)) return {};
  if (kind.decoding == Decoding::table && slot >= kBasicShapes) return {};
  Shape shape = policy_of(unit).shape(kind.loop, slot);
  // Zero points take more sums than sixteen waves have registers for.
  if (kind == Kind{Loop::scaled, DType::int8} && shape.tokens > 16 && shape.waves() == 8) shape.resident = 1;
  while (shape.stages > 2 && shared_bytes_of(kind, shape) > most_shared_bytes(unit)) --shape.stages;
  return shared_bytes_of(kind, shape) > most_shared_bytes(unit) ? Shape{} : shape;
}

}  // namespace narrowcast::kernels::mma
