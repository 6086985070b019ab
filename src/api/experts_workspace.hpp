// What lies in the workspace of a layer of experts. docs/experts.md states its size.
#pragma once

#include <cstddef>
#include <optional>

#include "narrowcast/experts.hpp"

namespace narrowcast::api {

bool has_scale_for_each_expert(const ExpertInput& input);

struct ExpertsWorkspace {
  // With no memory, only `bytes` is of use.
  ExpertsWorkspace(std::byte* memory, const TensorView& x, const ExpertIds& ids, const ExpertLayer& layer);

  bool sorted_input = false;  // the first product's input has a row for each slot, and so needs no sources
  SegmentsView segments;
  TensorView live_rows;
  std::optional<QuantizedView> input;       // [T, H], or [R, H] if it is sorted
  std::optional<QuantizedView> unsorted;    // [T, H], where codes wait to be copied there; it lies in `rows`
  std::optional<QuantizedView> down_input;  // [R, I]
  TensorView hidden;                        // [R, I]
  TensorView rows;                          // [R, H]; before the second product, any sorted copy of `x`
  // Room for either quantized input as bf16 values, where its weight is prepacked. Else they have no type.
  TensorView decoded_input;
  TensorView decoded_down_input;
  size_t bytes = 0;
};

}  // namespace narrowcast::api
