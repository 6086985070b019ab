// One side of a product, from an operator's arguments to the library's Factor.
#pragma once

#include <cstdint>

#include "api/geometry.hpp"
#include "narrowcast/narrowcast.hpp"
#include "python/csrc/prepacked.hpp"
#include "python/csrc/quantized_arguments.hpp"

namespace narrowcast::python {

// As NC_QUANTIZED_SCHEMA, but a bare tensor has no scale, and an absent factor no data. A prepacked weight
// has its bytes for data, and its shape tensor for a scale.
#define NC_FACTOR_SCHEMA(name)                                                                      \
  "Tensor? " name ", Tensor? " name "_scale, int " name "_scheme, bool " name "_odd, Tensor? " name \
  "_zero_point, Tensor? " name "_global_scale, Tensor? " name "_offset, "

// Only `any_weight` may stay transposed.
enum class Use : uint8_t { input, weight, any_weight };

struct FactorArguments {
  Maybe data;
  Maybe scale;
  int64_t scheme;
  bool odd;
  Maybe zero_point;
  Maybe global_scale;
  Maybe offset;

  const Tensor& tensor() const {
    if (!data) refuse("an operand is missing");
    return *data;
  }

  Factor factor(Call& call, const api::PartNames& names, Use use) const {
    TensorView codes = call.view(names.data, tensor());
    if (scale && codes.shape.rank() == 1 && scale->dim() > 2)
      return prepacked_view(call, tensor(), *scale, scheme);
    const bool transposed = !formats::is_packed(scheme_of(scheme).format) && api::is_transposed(codes);
    if (use == Use::input || !(api::has_matrices_apart(codes) || (use == Use::any_weight && transposed)))
      codes = call.rows(names.data, tensor());
    if (!scale) return codes;
    return QuantizedArguments{tensor(), *scale, scheme, odd, zero_point, global_scale, offset}.view(
        call, names, codes);
  }
};

// Gives `Operators` the types of FactorArguments' members, as a pack.
template <template <class...> class Operators>
using WithFactorParts = Operators<Maybe, Maybe, int64_t, bool, Maybe, Maybe, Maybe>;

}  // namespace narrowcast::python
