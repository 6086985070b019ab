// What the host passes to the Hopper matmuls. This header needs no GPU compiler.
#pragma once

#include <cstdint>

#include "narrowcast/formats/linear_problem.hpp"
#include "narrowcast/kernels/linear/arguments.hpp"

namespace narrowcast::kernels::sm90 {

inline constexpr uint32_t kStep = 128;  // bytes of a row, in each box that TMA loads

inline constexpr uint32_t kScaleSteps = 8;  // whose block scales are fetched together

// How a wide kernel's TMA brings the activations' block scales: not at all, or as they lie in memory.
enum class ScaleBox : uint8_t { none, by_token, by_step };

// A wide kernel's warp stores this much of its tile at a time.
inline constexpr uint32_t kPatchRows = 16;
NC_INLINE constexpr uint32_t patch_columns(uint32_t channels) { return channels > 64 ? 64 : channels / 2; }

// What happens to each step's sums.
enum class Scaling : uint8_t {
  none,    // they stay in the matrix unit: int8, and FP8 with fast_accum
  whole,   // they are added to fp32 sums
  coarse,  // the same, times a scale for each token and one for every 16 channels
  fine,    // the same, with a scale for each channel
};

// How a weight-only kernel makes 16-bit values of prepacked codes.
enum class Decoding : uint8_t { none, int4, int8, e4m3, e2m1, nvfp4, hif8 };

struct DecodingFacts {
  Format format;
  uint32_t group;  // the narrowest that it takes; zero if it takes none
  bool shifts;
};

NC_INLINE constexpr DecodingFacts facts_of(Decoding decoding) {
  switch (decoding) {
    case Decoding::int4: return {Format::int4, 32, true};
    case Decoding::int8: return {Format::int8, 32, true};
    case Decoding::e4m3: return {Format::e4m3, 32, false};
    case Decoding::e2m1: return {Format::e2m1, 32, false};
    case Decoding::nvfp4: return {Format::e2m1, 16, false};
    default: return {Format::hif8, 0, false};
  }
}

struct Instance {
  Format format;
  Scaling scaling;
  bool narrow;
  int tokens;
  int channels;
  int stages;
  int buffers = 0;                     // of each warp, for patches on their way out
  Decoding decoding = Decoding::none;  // these three are for weight-only kernels
  DType values = DType::none;
  int slices = 1;

  // Of K, in each stage.
  constexpr uint32_t depth() const {
    return decoding != Decoding::none && !narrow ? kStep / 2 : kStep * slices;
  }
};

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct Args {
  TensorMap a{};
  TensorMap w[2]{};
  TensorMap out{};
  TensorMap a_scales{};
  ScaleBox scale_box = ScaleBox::none;
  TileOrder order{};  // of the clusters
  uint32_t cluster = 1;
  uint32_t clusters = 0;
  uint32_t steps = 0;
  uint32_t stage_bytes = 0;  // in a weight-only kernel, of one box of tokens
  uint32_t prefetch_steps = 0;
  const float* weight_sums = nullptr;
  formats::LinearProblem problem{};
};

inline constexpr uint32_t kWeightSumThreads = 256;

// Sums each row of int8 weights, which a zero point in the activations multiplies.
struct WeightSumArgs {
  formats::Operand w[2]{};
  float* sums = nullptr;  // [batches, weights, n]
  uint32_t weights = 1;
  uint32_t rows = 0;  // of all the matrices
  uint32_t n = 0;
  uint32_t k = 0;
};

}  // namespace narrowcast::kernels::sm90
