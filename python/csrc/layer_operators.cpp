// The private operators under Linear. Each does a whole layer in one call with few arguments, since an eager
// model waits for the host. narrowcast/_core/ops.py has their fake kernels.
#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>
#include <utility>

#include "narrowcast/narrowcast.hpp"
#include "python/csrc/factor_arguments.hpp"
#include "python/csrc/product.hpp"
#include "python/csrc/tuning.hpp"

namespace narrowcast::python {
namespace {

Tensor product(Call& call, const Factor& a, const Factor& w, Maybe bias, DType dtype) {
  const Dims shape = linear_shape(a, w);
  const TensorLayout layout{dtype, shape, contiguous_strides(shape)};
  Tensor out = call.allocate(layout);
  multiply(call, {a, w}, layout.view(out.data_ptr()), {.bias = call.bias("bias", bias), .plan = forced_plan});
  return out;
}

// A layer's quantized input in one tensor of bytes, since each allocation costs time: the codes, and then the
// scales.
class QuantizedInput {
 public:
  QuantizedInput(const Dims& shape, int64_t scheme) : layout_(checked_layout(shape, scheme_of(scheme))) {
    layout_.data = aligned_layout(layout_.data.dtype, layout_.data.shape);
    scales_at_ = formats::round_up(layout_.data.bytes(), size_t{256});
  }

  int64_t bytes() const { return static_cast<int64_t>(scales_at_ + layout_.scale.bytes()); }

  QuantizedView view(Call& call, const Tensor& memory) const {
    const TensorView all = call.view("the quantized input", memory);
    if (all.dtype != DType::uint8 || all.shape != Dims{bytes()} || !all.has_rows())
      refuse("the quantized input is not that of x");
    return layout_.view({all.data, static_cast<std::byte*>(all.data) + scales_at_});
  }

 private:
  QuantizedLayout layout_;
  size_t scales_at_ = 0;
};

Factor weight_of(Call& call, const Tensor& w, const Tensor& scale, int64_t scheme) {
  const MaybeTensor none;
  return QuantizedArguments{w, scale, scheme, false, none, none, none}.view(
      call, api::kWeightNames, call.rows(api::kWeightNames.data, w));
}

// Returns the product, and the quantized x for `multiply_quantized`.
std::tuple<Tensor, Tensor> quantize_for_several(const Tensor& x, int64_t x_scheme, Maybe x_scale,
                                                const Tensor& w, const Tensor& w_scale, int64_t w_scheme,
                                                Maybe bias) {
  Call call(x);
  const MaybeTensor none;
  const TensorView values = call.rows("x", x);
  const QuantizedInput input(values.shape, x_scheme);
  Tensor memory = call.allocate({DType::uint8, {input.bytes()}, {1}});
  const QuantizedView a = input.view(call, memory);
  const QuantizeOptions options = shared_options(call, a, x_scale, {}, none, none, none);
  raise_on_error(
      quantize(call.context(quantize_workspace_size(values, a.scheme, options)), values, a, options));
  return {product(call, a, weight_of(call, w, w_scale, w_scheme), bias, values.dtype), std::move(memory)};
}

Tensor quantize_and_multiply(const Tensor& x, int64_t x_scheme, Maybe x_scale, const Tensor& w,
                             const Tensor& w_scale, int64_t w_scheme, Maybe bias) {
  return std::get<0>(quantize_for_several(x, x_scheme, x_scale, w, w_scale, w_scheme, bias));
}

// x gives only its shape and type.
Tensor multiply_quantized(const Tensor& x, int64_t x_scheme, const Tensor& quantized, const Tensor& w,
                          const Tensor& w_scale, int64_t w_scheme, Maybe bias) {
  Call call(x);
  const TensorView values = call.view("x", x);
  const QuantizedView a = QuantizedInput(values.shape, x_scheme).view(call, quantized);
  return product(call, a, weight_of(call, w, w_scale, w_scheme), bias, values.dtype);
}

// For a weight [n, k] with no offset.
Tensor multiply_prepacked(const Tensor& x, const Tensor& bytes, int64_t n, int64_t k, int64_t scheme,
                          Maybe bias) {
  Call call(x);
  const TensorView values = call.rows("a", x);
  const PrepackedView w{scheme_of(scheme), {n, k}, DType::none, prepacked_memory(call, bytes)};
  return product(call, values, w, bias, values.dtype);
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("quantize_and_multiply", TORCH_BOX(&quantize_and_multiply));
  library.impl("quantize_for_several", TORCH_BOX(&quantize_for_several));
  library.impl("multiply_quantized", TORCH_BOX(&multiply_quantized));
  library.impl("multiply_prepacked", TORCH_BOX(&multiply_prepacked));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowcast, library) {
  const auto define = [&](const std::string& name, const char* input, const char* result) {
    const std::string weight = ", Tensor w, Tensor w_scale, int w_scheme, Tensor? bias) -> ";
    library.def((name + "(Tensor x, int x_scheme, " + input + weight + result).c_str());
  };
  define("quantize_and_multiply", "Tensor? x_scale", "Tensor");
  define("quantize_for_several", "Tensor? x_scale", "(Tensor, Tensor)");
  define("multiply_quantized", "Tensor quantized", "Tensor");
  library.def("multiply_prepacked(Tensor x, Tensor bytes, int n, int k, int scheme, Tensor? bias) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(narrowcast, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(narrowcast, CUDA, library) { register_kernels(library); }

}  // namespace narrowcast::python
