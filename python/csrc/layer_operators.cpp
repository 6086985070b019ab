// The private operators under Linear. Each does a whole layer in one call with few arguments, since an eager
// model waits for the host. narrowcast/_core/ops.py has their fake kernels.
#include <torch/csrc/stable/library.h>

#include <tuple>
#include <utility>

#include "narrowcast/narrowcast.hpp"
#include "python/csrc/factor_arguments.hpp"
#include "python/csrc/tuning.hpp"

namespace narrowcast::python {
namespace {

Tensor multiply(Call& call, const Factor& a, const Factor& w, Maybe bias, DType dtype) {
  const Dims shape = linear_shape(a, w);
  const TensorLayout layout{dtype, shape, contiguous_strides(shape)};
  Tensor out = call.allocate(layout);
  const auto table = InstalledTable::get();
  Context context = call.context(linear_workspace_size(a, w));
  context.tuning = table.get();
  call.finish(linear(context, a, w, layout.view(out.data_ptr()),
                     {.bias = call.bias("bias", bias), .plan = forced_plan}));
  return out;
}

// Returns the product, and then the codes and scales of x, which another layer may take.
std::tuple<Tensor, Tensor, Tensor> quantize_and_multiply(const Tensor& x, int64_t x_scheme, Maybe x_scale,
                                                         const Tensor& w, const Tensor& w_scale,
                                                         int64_t w_scheme, Maybe bias) {
  Call call(x);
  const MaybeTensor none;
  const TensorView values = call.rows("x", x);
  const QuantizedLayout layout = checked_layout(values.shape, scheme_of(x_scheme));
  const Factor weight = QuantizedArguments{w, w_scale, w_scheme, false, none, none, none}.view(
      call, api::kWeightNames, call.rows(api::kWeightNames.data, w));
  Tensor codes = call.allocate(layout.data);
  Tensor scale = call.allocate(layout.scale);
  const QuantizedView a = layout.view({codes.data_ptr(), scale.data_ptr()});
  const QuantizeOptions options = shared_options(call, a, x_scale, {}, none, none, none);
  raise_on_error(quantize(call.context(quantize_workspace_size(values, a.scheme, options)), values, a, options));
  return {multiply(call, a, weight, bias, values.dtype), std::move(codes), std::move(scale)};
}

// For a weight [n, k] with no offset.
Tensor multiply_prepacked(const Tensor& x, const Tensor& bytes, int64_t n, int64_t k, int64_t scheme,
                          Maybe bias) {
  Call call(x);
  const TensorView values = call.aligned_rows(x, call.rows("a", x));
  const PrepackedView w{scheme_of(scheme), {n, k}, DType::none, prepacked_memory(call, bytes)};
  return multiply(call, values, w, bias, values.dtype);
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("quantize_and_multiply", TORCH_BOX(&quantize_and_multiply));
  library.impl("multiply_prepacked", TORCH_BOX(&multiply_prepacked));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowcast, library) {
  library.def(
      "quantize_and_multiply(Tensor x, int x_scheme, Tensor? x_scale, Tensor w, Tensor w_scale, int w_scheme, "
      "Tensor? bias) -> (Tensor, Tensor, Tensor)");
  library.def("multiply_prepacked(Tensor x, Tensor bytes, int n, int k, int scheme, Tensor? bias) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(narrowcast, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(narrowcast, CUDA, library) { register_kernels(library); }

}  // namespace narrowcast::python
