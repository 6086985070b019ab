// Checks a quantizer's options against its scheme, and adds them to its problem.
#pragma once

#include "api/arguments.hpp"
#include "narrowcast/operations.hpp"
#include "narrowcast/problem/quantize.hpp"

namespace narrowcast::api {

Status check_fusable(const Scheme& scheme, const QuantizeOptions& options);

// `shape` is that of the values.
Status check_options(const Dims& shape, const QuantizedView& q, const QuantizeOptions& options);

// Also takes the parts of q.
void take_options(Arguments& arguments, const Dims& shape, const QuantizedView& q,
                  const QuantizeOptions& options, problem::Quantize& problem);

}  // namespace narrowcast::api
