#pragma once

#include <cstdint>

#include "narrowcast/linear.hpp"

namespace narrowcast::api {

// On a GPU, dequantizes rows of a prepacked [N, K] weight into `out`: fp16 or bf16 rows that start and end at
// multiples of 16 bytes. `first_row` is a multiple of 64.
Status expand(const Context& context, const Factor& w, int64_t first_row, const TensorView& out);

}  // namespace narrowcast::api
