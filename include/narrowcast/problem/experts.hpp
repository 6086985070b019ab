// The arguments of the operations around a layer's grouped products, once they have been checked.
#pragma once

#include <cstdint>

#include "narrowcast/experts.hpp"
#include "narrowcast/problem/operands.hpp"
#include "narrowcast/problem/segments.hpp"

namespace narrowcast::problem {

// Added to the sum that renormalizes a token's weights, which is zero if every score underflows.
inline constexpr float kWeightSumFloor = 1e-20F;

struct Route {
  Matrix logits{};
  Matrix ids{};
  Matrix weights{};
  Array bias{};
  uint32_t tokens = 0;
  uint32_t experts = 0;
  uint32_t k = 0;
  uint32_t groups = 1;
  uint32_t top_groups = 1;
  float scale = 1;
  DType dtype = DType::fp32;
  RouterScore score = RouterScore::softmax;
  bool renormalize = true;
};

struct Sort {
  Routing routing{};
  uint32_t slots = 0;
  uint32_t k = 1;
  int32_t* starts = nullptr;
  int32_t* counts = nullptr;
  int32_t* sources = nullptr;
  int32_t* slot_rows = nullptr;
  int32_t* live_rows = nullptr;  // if present, gets the sum of the counts
};

// Where each of the T × k slots has its row.
struct SlotRows {
  const int32_t* rows = nullptr;  // without these, slot s has row s unless `routing` skips it
  Routing routing{};
  uint32_t tokens = 0;
  uint32_t k = 0;
  uint32_t limit = 0;  // a slot whose row is not below this is skipped
};

struct Combine {
  SlotRows slots{};
  Matrix rows{};
  Matrix weights{};
  Matrix out{};
  uint32_t columns = 0;
  DType rows_dtype = DType::fp32;
  DType weights_dtype = DType::fp32;
  DType out_dtype = DType::fp32;
};

// Gives each slot's row a copy of its token, and of that token's scales or its expert's. Either may be empty.
struct Spread {
  SlotRows slots{};
  Matrix tokens{};
  Matrix rows{};
  uint32_t halves = 0;  // in a token, which is copied as 16-bit words
  const float* scales = nullptr;
  float* row_scales = nullptr;
  uint32_t scales_per_row = 0;
  bool scales_by_expert = false;
};

}  // namespace narrowcast::problem
