// One product of an operator. It goes to the vendor's library, or else to our kernels, for which its operands
// are first copied into the forms that the tuned ones take.
#pragma once

#include <optional>

#include "narrowcast/narrowcast.hpp"
#include "python/csrc/tensors.hpp"

namespace narrowcast::python {

struct Operands {
  Factor a;
  Factor w;
  std::optional<Factor> up{};
  std::optional<SegmentsView> segments{};
};

void multiply(Call& call, const Operands& operands, const TensorView& out, const LinearOptions& options);
LinearSurvey survey(Call& call, const Operands& operands, const TensorView& out,
                    const LinearOptions& options);

// The view or, on a GPU, a copy whose rows follow each other from multiples of 16 bytes.
TensorView aligned_rows(Call& call, const TensorView& view);

// Such rows, for a shape of any rank.
TensorLayout aligned_layout(DType dtype, const Dims& shape);

}  // namespace narrowcast::python
