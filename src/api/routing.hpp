// Checks the arguments that say which rows belong to which expert. These functions read no tensor's memory.
#pragma once

#include <cstdint>

#include "api/arguments.hpp"
#include "narrowcast/experts.hpp"
#include "narrowcast/problem/experts.hpp"

namespace narrowcast::api {

struct SegmentSizes {
  int64_t experts;
  int64_t rows;
  int64_t input_rows;
};

problem::Segments segments(Arguments& arguments, const SegmentsView& view, const SegmentSizes& sizes);

Status validate(const ExpertIds& ids);

Status sort_problem(const ExpertIds& ids, const SegmentsView& out, const TensorView& expert_map,
                    problem::Sort& problem);
Status combine_problem(const TensorView& rows, const SegmentsView& segments, const TensorView& weights,
                       const TensorView& out, problem::Combine& problem);

}  // namespace narrowcast::api
