// The private operators under narrowcast's Python API. narrowcast/_core/ops.py has their fake kernels.
#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "narrowcast/narrowcast.hpp"
#include "python/csrc/errors.hpp"
#include "python/csrc/quantized_arguments.hpp"
#include "python/csrc/scheme_code.hpp"
#include "python/csrc/tensors.hpp"

namespace narrowcast::python {
namespace {

using Tensors = std::vector<Tensor>;

#define NC_OPTIONS_SCHEMA                                                         \
  "Tensor? scale, float? scale_value, Tensor? global_scale, Tensor? zero_point, " \
  "Tensor? amax, Tensor? channel_scale, Tensor? num_rows, float? code_max, "      \
  "float? min_scale, float? amax_limit, int x_scheme, Tensor? x_scale, Tensor? x_global_scale"

struct QuantizeArguments {
  const MaybeTensor& scale;
  Number scale_value;
  const MaybeTensor& global_scale;
  const MaybeTensor& zero_point;
  const MaybeTensor& amax;
  const MaybeTensor& channel_scale;
  const MaybeTensor& num_rows;
  Number code_max;
  Number min_scale;
  Number amax_limit;
  int64_t x_scheme;  // with the next two, where x holds FP8 codes
  const MaybeTensor& x_scale;
  const MaybeTensor& x_global_scale;

  Scheme scheme(int64_t code) const { return scheme_of(code, code_max, min_scale, amax_limit); }

  void run(Call& call, const TensorView& x, const QuantizedView& q, Maybe importance = {},
           Maybe rows = {}) const {
    QuantizeOptions options = shared_options(call, q, scale, scale_value, global_scale, zero_point, num_rows);
    options.importance = call.laid_out("importance", importance, {});
    if (rows) options.rows = call.slots("rows", *rows);
    options.amax = call.laid_out("amax", amax, {});
    options.channel_scale = call.laid_out("channel_scale", channel_scale, {});
    const Context context = call.context(quantize_workspace_size(x, q.scheme, options));
    if (!x_scale) return call.finish(quantize(context, x, q, options));
    const QuantizedView codes{
        scheme_of(x_scheme),           x.shape, x,
        call.view("x.scale", x_scale), {},      call.view("x.global_scale", x_global_scale)};
    call.finish(quantize(context, codes, q, options));
  }
};

// The tensors come in this order: data, scale, and a zero point or a global scale.
QuantizedView allocate(const Call& call, const QuantizedLayout& layout, Tensors& outputs) {
  outputs.reserve(3);
  return {layout.scheme,
          layout.shape,
          call.allocate(layout.data, outputs),
          call.allocate(layout.scale, outputs),
          call.allocate(layout.zero_point, outputs),
          call.allocate(layout.global_scale, outputs)};
}

// The packs below stand for the members of QuantizeArguments, so that they are spelled out once more only.
template <class... Options>
struct QuantizeOperators {
  static Tensors searching(Maybe importance, const Tensor& x, int64_t scheme, Options... options) {
    const QuantizeArguments arguments{options...};
    Call call(x);
    const TensorView values = call.rows_or_columns("x", x);
    Tensors outputs;
    arguments.run(call, values,
                  allocate(call, checked_layout(values.shape, arguments.scheme(scheme)), outputs),
                  importance);
    return outputs;
  }

  static Tensors allocating(const Tensor& x, int64_t scheme, Options... options) {
    return searching({}, x, scheme, options...);
  }

  // Without `rows`, `data` has the shape of x.
  static void scattering(const Tensor& data, const Tensor& scale, Maybe zero_point, Maybe global_scale,
                         Maybe importance, Maybe rows, const Tensor& x, int64_t scheme, Options... options) {
    const QuantizeArguments arguments{options...};
    Call call(x);
    const TensorView values = call.rows_or_columns("x", x);
    const std::string_view name = api::kOutputNames.data;
    const TensorView codes = rows ? call.output_pages(name, data) : call.output_rows(name, data);
    Dims shape = rows ? codes.shape : values.shape;
    if (shape.rank() > 0 && values.shape.rank() > 0) shape.back() = values.shape.back();
    arguments.run(call, values,
                  output_view(call, arguments.scheme(scheme), shape, codes, scale, zero_point, global_scale),
                  importance, rows);
  }

  static void mutating(const Tensor& data, const Tensor& scale, const MaybeTensor& zero_point,
                       const MaybeTensor& global_scale, const Tensor& x, int64_t scheme, Options... options) {
    scattering(data, scale, zero_point, global_scale, {}, {}, x, scheme, options...);
  }
};

using Quantize = QuantizeOperators<Maybe, Number, Maybe, Maybe, Maybe, Maybe, Maybe, Number, Number, Number,
                                   int64_t, Maybe, Maybe>;

// Torch spends more on passing the options above than we do on a launch, so the usual calls have short
// forms: one for a scheme of two tensors, and one for two levels.
Tensors quantize_briefly(const Tensor& x, int64_t scheme, const MaybeTensor& scale,
                         const MaybeTensor& global_scale) {
  const MaybeTensor none;
  return Quantize::allocating(x, scheme, scale, {}, global_scale, none, none, none, none, {}, {}, {}, 0, none,
                              none);
}

std::tuple<Tensor, Tensor> quantize_plain(const Tensor& x, int64_t scheme, const MaybeTensor& scale) {
  Tensors parts = quantize_briefly(x, scheme, scale, {});
  return {std::move(parts.at(0)), std::move(parts.at(1))};
}

std::tuple<Tensor, Tensor, Tensor> quantize_two_level(const Tensor& x, int64_t scheme,
                                                      const MaybeTensor& global_scale) {
  Tensors parts = quantize_briefly(x, scheme, {}, global_scale);
  return {std::move(parts.at(0)), std::move(parts.at(1)), std::move(parts.at(2))};
}

template <class... Parts>
struct QuantizedOperators {
  static Tensor dequantize(int64_t dtype, const Tensor& data, Parts... parts) {
    if (dtype < static_cast<int>(DType::fp32) || dtype > static_cast<int>(DType::bf16)) {
      refuse("dtype must be fp32, fp16 or bf16");
    }
    Call call(data);
    const QuantizedView q = QuantizedArguments{data, parts...}.view(call);
    const Tensor out = call.allocate({static_cast<DType>(dtype), q.shape, contiguous_strides(q.shape)});
    call.finish(narrowcast::dequantize(call.context(), q, call.view("out", out)));
    return out;
  }

  static void dequantize_out(const Tensor& out, const Tensor& data, Parts... parts) {
    Call call(data);
    const QuantizedView q = QuantizedArguments{data, parts...}.view(call);
    call.finish(narrowcast::dequantize(call.context(), q, call.output_rows("out", out)));
  }

  // Returns the scale, and any zero point or offset.
  static Tensors with_layout(int64_t scheme, const Tensor& data, Parts... parts) {
    Call call(data);
    const QuantizedView from = QuantizedArguments{data, parts...}.view(call);
    const QuantizedLayout layout = checked_layout(from.shape, scheme_of(scheme));
    Tensors outputs;
    const QuantizedView to{
        .scheme = layout.scheme,
        .shape = layout.shape,
        .scale = call.allocate(layout.scale, outputs),
        .zero_point = call.allocate(layout.zero_point, outputs),
        .offset = call.allocate({from.offset.dtype, layout.scale.shape, layout.scale.strides}, outputs)};
    call.finish(narrowcast::with_layout(call.context(), from, to));
    return outputs;
  }

  static Tensors to_fnuz(const Tensor& data, Parts... parts) {
    Call call(data);
    const QuantizedView from = QuantizedArguments{data, parts...}.view(call);
    Tensors outputs;
    const QuantizedView to = allocate(call, quantized_layout(from.shape, fnuz_scheme(from.scheme)), outputs);
    call.finish(narrowcast::to_fnuz(call.context(), from, to));
    return outputs;
  }
};

using OnQuantized = QuantizedOperators<const Tensor&, int64_t, bool, Maybe, Maybe, Maybe>;

Tensor amax_operator(const Tensor& x, int64_t scheme) {
  Call call(x);
  const TensorView values = call.rows("x", x);
  const Block block = scheme_of(scheme).block;
  const Tensor out = call.allocate(checked_layout(values.shape, {.block = block}).scale);
  call.finish(amax(call.context(amax_workspace_size(values, block)), values, block, call.view("out", out)));
  return out;
}

Tensor cast_operator(const Tensor& x, int64_t scheme, bool saturate) {
  Call call(x);
  const TensorView values = call.rows("x", x);
  const Format format = scheme_of(scheme).format;
  const Tensor out = call.allocate(checked_layout(values.shape, {.format = format}).data);
  call.finish(cast(call.context(), values, format, call.view("out", out), {saturate}));
  return out;
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("quantize", TORCH_BOX(&Quantize::allocating));
  library.impl("quantize_plain", TORCH_BOX(&quantize_plain));
  library.impl("quantize_two_level", TORCH_BOX(&quantize_two_level));
  library.impl("quantize_out", TORCH_BOX(&Quantize::mutating));
  library.impl("search", TORCH_BOX(&Quantize::searching));
  library.impl("quantize_into", TORCH_BOX(&Quantize::scattering));
  library.impl("dequantize", TORCH_BOX(&OnQuantized::dequantize));
  library.impl("dequantize_out", TORCH_BOX(&OnQuantized::dequantize_out));
  library.impl("with_layout", TORCH_BOX(&OnQuantized::with_layout));
  library.impl("to_fnuz", TORCH_BOX(&OnQuantized::to_fnuz));
  library.impl("amax", TORCH_BOX(&amax_operator));
  library.impl("cast", TORCH_BOX(&cast_operator));
}

}  // namespace

STABLE_TORCH_LIBRARY(narrowcast, library) {
  library.def("quantize(Tensor x, int scheme, " NC_OPTIONS_SCHEMA ") -> Tensor[]");
  library.def("quantize_out(" NC_OUT_SCHEMA "Tensor x, int scheme, " NC_OPTIONS_SCHEMA ") -> ()");
  // Exported programs hold the two schemas above, so later options have operators of their own.
  library.def("search(Tensor? importance, Tensor x, int scheme, " NC_OPTIONS_SCHEMA ") -> Tensor[]");
  library.def("quantize_into(" NC_OUT_SCHEMA
              "Tensor? importance, Tensor? rows, Tensor x, int scheme, " NC_OPTIONS_SCHEMA ") -> ()");
  library.def("quantize_plain(Tensor x, int scheme, Tensor? scale) -> (Tensor, Tensor)");
  library.def("quantize_two_level(Tensor x, int scheme, Tensor? global_scale) -> (Tensor, Tensor, Tensor)");
  library.def("dequantize(int dtype, " NC_QUANTIZED_SCHEMA ") -> Tensor");
  library.def("dequantize_out(Tensor(a!) out, " NC_QUANTIZED_SCHEMA ") -> ()");
  library.def("with_layout(int new_scheme, " NC_QUANTIZED_SCHEMA ") -> Tensor[]");
  library.def("to_fnuz(" NC_QUANTIZED_SCHEMA ") -> Tensor[]");
  library.def("amax(Tensor x, int scheme) -> Tensor");
  library.def("cast(Tensor x, int scheme, bool saturate) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(narrowcast, CPU, library) { register_kernels(library); }

// Also in a build without a GPU back end, where the library explains what is missing.
STABLE_TORCH_LIBRARY_IMPL(narrowcast, CUDA, library) { register_kernels(library); }

}  // namespace narrowcast::python
