// Copies of operands, in the forms that faster kernels take.
#pragma once

#include <cstdint>

#include "narrowcast/linear.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast::api {

// On a GPU, dequantizes rows of a prepacked [N, K] weight into `out`: fp16 or bf16 rows that start and end at
// multiples of 16 bytes. `first_row` is a multiple of 64.
Status expand(const Context& context, const Factor& w, int64_t first_row, const TensorView& out);

// On a GPU. `from` has rows, or is one-byte codes that are transposed. A row has under 2^31 bytes.
Status copy_rows(const Context& context, const TensorView& from, const TensorView& to);

// On a GPU. `to` gets an operand's block scales as row-major fp32.
Status widen_scales(const Context& context, const problem::Operand& from, const TensorView& to);

}  // namespace narrowcast::api
