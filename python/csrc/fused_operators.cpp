// The private operators under rms_norm_quantize and gated_quantize. narrowcast/_core/ops.py has their fake
// kernels.
#include <torch/csrc/stable/library.h>

#include <tuple>
#include <vector>

#include "narrowcast/narrowcast.hpp"
#include "python/csrc/quantized_arguments.hpp"
#include "python/csrc/swiglu.hpp"

namespace narrowcast::python {
namespace {

// With a weight it is the norm, and else the gate.
#define NC_FUSED_SCHEMA                                                                                \
  "Tensor x, int scheme, Tensor? weight, float eps, float weight_offset, int activation, "             \
  "Tensor(r!)? residual, Tensor(y!)? y_out, Tensor? scale, float? scale_value, Tensor? global_scale, " \
  "Tensor? zero_point, Tensor? num_rows, float? code_max, float? min_scale, float? amax_limit"

struct FusedArguments {
  const Tensor& x;
  int64_t scheme_code;
  Maybe weight;
  double eps;
  double weight_offset;
  int64_t activation;
  Maybe residual;
  Maybe y_out;
  Maybe scale;
  Number scale_value;
  Maybe global_scale;
  Maybe zero_point;
  Maybe num_rows;
  Number code_max;
  Number min_scale;
  Number amax_limit;
  double alpha = 1;
  Number limit{};
  double up_offset = 0;

  Scheme scheme() const { return scheme_of(scheme_code, code_max, min_scale, amax_limit); }

  Dims y_shape(Dims shape) const {
    if (!weight && shape.rank() > 0) shape.back() /= 2;
    return shape;
  }

  void run(Call& call, const TensorView& values, const QuantizedView& q) const {
    const QuantizeOptions options =
        shared_options(call, q, scale, scale_value, global_scale, zero_point, num_rows);
    const TensorView y = y_out ? call.output_rows("y_out", *y_out) : TensorView{};
    if (!weight) {
      const GateOptions gate{static_cast<Activation>(activation), y, swiglu_of(alpha, limit, up_offset)};
      return call.finish(gated_quantize(call.context(), values, q, gate, options));
    }
    const RmsNormOptions norm{static_cast<float>(eps), static_cast<float>(weight_offset),
                              residual ? call.output_rows("residual", *residual) : TensorView{}, y};
    call.finish(
        rms_norm_quantize(call.context(), values, call.laid_out("weight", weight, {}), q, norm, options));
  }
};

// The pack stands for the members of FusedArguments.
template <class... Members>
struct FusedOperators {
  // For a scheme of two tensors. The compiler takes no list from an operator that writes to its arguments.
  static std::tuple<Tensor, Tensor> allocating(Members... members) {
    const FusedArguments arguments{members...};
    Call call(arguments.x);
    const TensorView values = call.rows("x", arguments.x);
    const QuantizedLayout layout = checked_layout(arguments.y_shape(values.shape), arguments.scheme());
    std::vector<Tensor> parts;
    arguments.run(
        call, values,
        {layout.scheme, layout.shape, call.allocate(layout.data, parts), call.allocate(layout.scale, parts)});
    return {parts[0], parts[1]};
  }

  static void mutating(const Tensor& data, const Tensor& scale, Maybe zero_point, Maybe global_scale,
                       Members... members) {
    const FusedArguments arguments{members...};
    Call call(arguments.x);
    const TensorView values = call.rows("x", arguments.x);
    arguments.run(
        call, values,
        output_view(call, arguments.scheme(), arguments.y_shape(values.shape),
                    call.output_rows(api::kOutputNames.data, data), scale, zero_point, global_scale));
  }
};

template <class... More>
using FusedWith = FusedOperators<const Tensor&, int64_t, Maybe, double, double, int64_t, Maybe, Maybe, Maybe,
                                 Number, Maybe, Maybe, Maybe, Number, Number, Number, More...>;
using Fused = FusedWith<>;
using SwiGluFused = FusedWith<double, Number, double>;

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("fused", TORCH_BOX(&Fused::allocating));
  library.impl("fused_out", TORCH_BOX(&Fused::mutating));
  library.impl("swiglu_fused", TORCH_BOX(&SwiGluFused::allocating));
  library.impl("swiglu_fused_out", TORCH_BOX(&SwiGluFused::mutating));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowcast, library) {
  library.def("fused(" NC_FUSED_SCHEMA ") -> (Tensor, Tensor)");
  library.def("fused_out(" NC_OUT_SCHEMA NC_FUSED_SCHEMA ") -> ()");
  library.def("swiglu_fused(" NC_FUSED_SCHEMA NC_SWIGLU_SCHEMA ") -> (Tensor, Tensor)");
  library.def("swiglu_fused_out(" NC_OUT_SCHEMA NC_FUSED_SCHEMA NC_SWIGLU_SCHEMA ") -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(narrowcast, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(narrowcast, CUDA, library) { register_kernels(library); }

}  // namespace narrowcast::python
