#include "narrowcast/prepack.hpp"

#include "api/copies.hpp"
#include "api/dispatch.hpp"
#include "api/geometry.hpp"
#include "api/message.hpp"
#include "api/operand.hpp"
#include "matmul/run.hpp"

namespace narrowcast {
namespace {

using api::Access;

Status validate(const PrepackedView& view) {
  NC_RETURN_IF_ERROR(narrowcast::validate(view.shape, view.scheme));
  if (view.shape.rank() >= 2 && api::element_count(view.shape) > 0) return {};
  return api::invalid("the weight has shape ", view.shape,
                      "; a prepacked one must be [..., N, K], and not empty");
}

Status move(const Context& context, const QuantizedView& plain, const PrepackedView& packed, bool unpack) {
  NC_RETURN_IF_ERROR(validate(packed));
  NC_RETURN_IF_ERROR(narrowcast::validate(plain.shape, plain.scheme));
  Scheme scheme = plain.scheme;
  scheme.scale_layout = packed.scheme.scale_layout;
  if (plain.shape != packed.shape || scheme != packed.scheme || plain.offset.dtype != packed.offset_dtype) {
    return api::invalid("one weight is ", api::describe(plain), ", and the other is ", api::describe(packed),
                        "; they must have one shape, one scheme and one type of offset");
  }
  if (unpack && formats::is_tiled(plain.scheme.scale_layout))
    return api::invalid("out's scales are ", plain.scheme.scale_layout,
                        "; unpack to another layout, and use with_layout");

  api::Arguments arguments;
  const api::Role from{api::kWeightNames, true, true, Access::read};
  const api::Role to{api::kOutputNames, true, true, Access::write};
  const api::PrepackedParts parts(packed.shape, packed.scheme, packed.offset_dtype);
  const problem::Prepack problem{.unpack = unpack,
                                 .batches = static_cast<uint32_t>(api::batch_count(plain.shape)),
                                 .n = static_cast<uint32_t>(api::matrix_rows(plain.shape)),
                                 .k = static_cast<uint32_t>(plain.shape.back()),
                                 .scales = parts.scales,
                                 .row_exponents = parts.row_exponents,
                                 .bytes = parts.bytes(),
                                 .plain = api::operand(arguments, plain, unpack ? to : from),
                                 .packed = api::operand(arguments, packed, unpack ? from : to)};
  NC_RETURN_IF_ERROR(arguments.finish());
  return api::dispatch(context, problem);
}

}  // namespace

Status api::expand(const Context& context, const Factor& w, int64_t first_row, const TensorView& out) {
  Arguments arguments;
  const int64_t k = w.view.shape.back();
  const problem::Expand problem{
      .w = operand(arguments, w, {kWeightNames, true, false}),
      .first_row = static_cast<uint32_t>(first_row),
      .rows = static_cast<uint32_t>(out.shape[0]),
      .k = static_cast<uint32_t>(k),
      .dtype = out.dtype,
      .out = arguments.rows("out", out, {out.dtype, {out.shape[0], k}}, Access::write)};
  NC_RETURN_IF_ERROR(arguments.finish());
  return gpu::run(context, problem);
}

Status api::copy_rows(const Context& context, const TensorView& from, const TensorView& to) {
  const auto as_bytes = [](TensorView view) {
    const int64_t size = size_of(view.dtype);
    for (int i = 0; i + 1 < view.shape.rank(); ++i) view.strides[i] *= size;
    view.shape.back() *= size;
    view.dtype = DType::e4m3;
    return view;
  };
  const TensorView bytes = as_bytes(from);
  Arguments arguments;
  const problem::Prepack problem{
      .batches = static_cast<uint32_t>(batch_count(bytes.shape)),
      .n = static_cast<uint32_t>(matrix_rows(bytes.shape)),
      .k = static_cast<uint32_t>(bytes.shape.back()),
      .plain = operand(arguments, bytes, {kWeightNames, true, true}),
      .packed = operand(arguments, as_bytes(to), {kOutputNames, false, true, Access::write})};
  NC_RETURN_IF_ERROR(arguments.finish());
  return gpu::run(context, problem);
}

Status api::widen_scales(const Context& context, const problem::Operand& from, const TensorView& to) {
  const formats::ScaleGrid& grid = from.scale_grid;
  return gpu::run(context, problem::CopyScales{from.scale,
                                               {static_cast<std::byte*>(to.data)},
                                               grid,
                                               {ScaleLayout::row_major, grid.rows, grid.columns}});
}

size_t prepacked_size(const PrepackedView& view) {
  return validate(view).ok() ? api::PrepackedParts(view.shape, view.scheme, view.offset_dtype).bytes() : 0;
}

bool prepack_helps(const DeviceFacts& facts, const Scheme& scheme, DType offset_dtype) {
  matmul::FamilySet usable;
  return matmul::families_in_use(facts, usable).ok() &&
         matmul::wants_prepacked(scheme, scheme.zero_point || offset_dtype != DType::none, usable);
}

Status prepack(const Context& context, const QuantizedView& w, const PrepackedView& out) {
  return move(context, w, out, false);
}

Status unpack(const Context& context, const PrepackedView& w, const QuantizedView& out) {
  return move(context, out, w, true);
}

}  // namespace narrowcast
