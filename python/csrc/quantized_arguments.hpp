// A quantized tensor, from an operator's arguments to the library's view.
#pragma once

#include "api/arguments.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/narrowcast.hpp"
#include "python/csrc/errors.hpp"
#include "python/csrc/scheme_code.hpp"
#include "python/csrc/tensors.hpp"

namespace narrowcast::python {

using Maybe = const MaybeTensor&;

inline QuantizedLayout checked_layout(const Dims& shape, const Scheme& scheme) {
  QuantizedLayout layout = quantized_layout(shape, scheme);
  if (layout.data.dtype == DType::none) raise_on_error(validate(shape, scheme));
  return layout;
}

// Inductor cannot compile a mutating call that has an e8m0 argument, so such scales may come as bytes.
inline TensorView as_scales(TensorView view, const Scheme& scheme) {
  if (scheme.scale_format == ScaleFormat::e8m0 && view.dtype == DType::uint8) view.dtype = DType::e8m0;
  return view;
}

// The options that all three quantizers have.
inline QuantizeOptions shared_options(Call& call, const QuantizedView& q, Maybe scale, Number scale_value,
                                      Maybe global_scale, Maybe zero_point, Maybe num_rows) {
  const TensorLayout scales{q.scale.dtype, q.scale.shape, q.scale.strides};
  return {.scale = as_scales(call.laid_out("scale", scale, scales), q.scheme),
          .zero_point = call.laid_out("zero_point", zero_point, scales),
          .global_scale = call.view("global_scale", global_scale),
          .scale_value = to_float(scale_value),
          .num_rows = call.view("num_rows", num_rows)};
}

// A quantizer's `out`.
inline QuantizedView output_view(Call& call, const Scheme& scheme, const Dims& shape, const TensorView& codes,
                                 const Tensor& scale, Maybe zero_point, Maybe global_scale) {
  const api::PartNames& names = api::kOutputNames;
  return {scheme,
          shape,
          codes,
          as_scales(call.view(names.scale, scale), scheme),
          call.view(names.zero_point, zero_point),
          call.view(names.global_scale, global_scale)};
}

// A quantized tensor as its operator arguments. `odd` says that the last byte of a row holds one code.
#define NC_OUT_SCHEMA \
  "Tensor(a!) out_data, Tensor(b!) out_scale, Tensor(c!)? out_zero_point, Tensor(d!)? out_global_scale, "

#define NC_QUANTIZED_SCHEMA                                                                             \
  "Tensor data, Tensor scale, int scheme, bool odd, Tensor? zero_point, Tensor? global_scale, Tensor? " \
  "offset"

struct QuantizedArguments {
  const Tensor& data;
  const Tensor& scale;
  int64_t scheme;
  bool odd;
  const MaybeTensor& zero_point;
  const MaybeTensor& global_scale;
  const MaybeTensor& offset;

  QuantizedView view(Call& call) const { return view(call, api::kInputNames, call.rows("q.data", data)); }

  QuantizedView view(Call& call, const api::PartNames& names, const TensorView& codes) const {
    QuantizedView q{.scheme = scheme_of(scheme), .data = codes};
    q.shape = q.data.shape;
    if (formats::is_packed(q.scheme.format) && q.shape.rank() > 0)
      q.shape.back() = 2 * q.shape.back() - (odd ? 1 : 0);
    const TensorLayout scales = checked_layout(q.shape, q.scheme).scale;
    q.scale = as_scales(call.laid_out(names.scale, scale, scales), q.scheme);
    q.zero_point = call.laid_out(names.zero_point, zero_point, scales);
    q.global_scale = call.view(names.global_scale, global_scale);
    q.offset = call.laid_out(names.offset, offset, scales);
    return q;
  }
};

}  // namespace narrowcast::python
