#include "api/operand.hpp"

#include <bit>

#include "api/geometry.hpp"
#include "api/message.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::api {
namespace {

uint8_t log2_of(int size) {
  return size < 0 ? problem::kWholeDimension : std::countr_zero(static_cast<unsigned>(size));
}

problem::Operand prepacked_operand(Arguments& arguments, const QuantizedView& q, const Role& role) {
  const DType offset = q.offset.dtype;
  if (offset != DType::none && (!formats::holds_floats(offset) || q.scheme.zero_point)) {
    arguments.fail(invalid(role.names.offset, " is ", offset,
                           "; it must be fp32, fp16 or bf16, and have no zero point beside it"));
    return {};
  }
  const PrepackedParts parts(q.shape, q.scheme, offset);
  const TensorLayout expected{DType::uint8, {static_cast<int64_t>(parts.bytes())}, {1}};
  std::byte* memory = arguments.array(role.names.data, q.data, expected, role.access).data;
  if (reinterpret_cast<uintptr_t>(memory) % 16 != 0)
    arguments.fail(invalid(role.names.data, " is prepacked; its address must be a multiple of 16"));
  if (memory == nullptr || q.data.shape != expected.shape) return {};
  problem::Operand result{.data = {memory},
                          .format = q.scheme.format,
                          .log2_block_rows = log2_of(q.scheme.block.rows),
                          .log2_block_columns = log2_of(q.scheme.block.columns),
                          .panels = parts.panels};
  if (!role.batched || q.shape.rank() < 3) result.panels.per_matrix = 0;
  result.scale = {memory + parts.scales_at(), parts.scale_dtype};
  if (parts.offset_dtype != DType::none) result.offset = {memory + parts.offsets_at(), parts.offset_dtype};
  if (parts.row_exponents > 0) result.row_exponents = memory + parts.row_exponents_at();
  if (parts.global_scales > 0) result.global_scale = {memory + parts.global_scale_at()};
  result.matrix_global_scales = parts.global_scales > 1 ? 1 : 0;
  return result;
}

// Lets a per-tensor or global scale be one for each of a weight's matrices, if that is what `q` has.
void expect_stacked_scales(const QuantizedView& q, QuantizedLayout& layout, problem::Operand& operand) {
  const Dims matrices{q.shape[0]};
  if (q.scheme.block == Block::tensor() && q.scale.shape == matrices) {
    layout.scale = {layout.scale.dtype, matrices, {1}};
    layout.zero_point = {layout.zero_point.dtype, matrices, {1}};
    operand.scale_grid = {ScaleLayout::row_major, static_cast<uint32_t>(matrices[0]), 1};
    operand.matrix_scale_rows = 1;
  }
  if (q.scheme.two_level() && q.global_scale.shape == matrices) {
    layout.global_scale.shape = matrices;
    operand.matrix_global_scales = 1;
  }
}

}  // namespace

bool holds_values(const Factor& factor) {
  return factor.plain && !formats::holds_codes(factor.view.data.dtype);
}

bool has_offset(const Factor& factor) {
  return factor.view.scheme.zero_point || factor.view.offset.dtype != DType::none;
}

int64_t batch_count(Dims shape) {
  if (shape.rank() < 3) return 1;
  shape.back() = shape[shape.rank() - 2] = 1;
  return element_count(shape);
}

int64_t matrix_rows(const Dims& shape) { return shape.rank() > 1 ? shape[shape.rank() - 2] : 1; }

std::string describe(const Factor& factor) {
  const Scheme& scheme = factor.view.scheme;
  if (factor.plain) return text(factor.view.shape, " ", factor.view.data.dtype);
  return text(factor.view.shape, " ", scheme.format, " with ", scheme.scale_format, " scales in blocks of ",
              scheme.block, has_offset(factor) ? " and a zero point or offset" : "",
              factor.prepacked ? ", prepacked" : "");
}

PrepackedParts::PrepackedParts(const Dims& shape, const Scheme& scheme, DType float_offset)
    : scale_dtype(formats::scale_dtype(scheme.scale_format)),
      offset_dtype(scheme.zero_point ? DType::int32 : float_offset),
      global_scales(scheme.two_level() ? batch_count(shape) : 0) {
  const int64_t columns = formats::round_up(shape.back(), 2 * formats::kUnitColumns);
  panels.per_matrix = formats::ceil_div(matrix_rows(shape), formats::kPanelRows);
  panels.units = columns / formats::kUnitColumns;
  panels.groups = scheme.block.columns < 0 ? 1 : formats::ceil_div(columns, scheme.block.columns);
  const uint64_t count = batch_count(shape) * panels.per_matrix;
  words = count * panels.units * formats::UnitOrder{scheme.format}.words();
  scales = count * panels.groups * formats::kPanelRows;
  const bool mxfp4 = scheme.format == Format::e2m1 && scheme.block == Block::group(32) &&
                     scale_dtype == DType::e8m0 && offset_dtype == DType::none;
  row_exponents = mxfp4 ? count * formats::kPanelRows : 0;
}

problem::Operand operand(Arguments& arguments, const Factor& factor, const Role& role) {
  const QuantizedView& q = factor.view;
  if (factor.prepacked) return prepacked_operand(arguments, q, role);
  const Block block = q.scheme.block;
  const int64_t rows = matrix_rows(q.shape);
  const bool batched = role.batched && q.shape.rank() > 2;
  QuantizedLayout layout = quantized_layout(q.shape, q.scheme);
  problem::Operand result{.format = q.scheme.format};
  if (holds_values(factor)) layout.data.dtype = result.values = q.data.dtype;

  const bool turned =
      role.weight && !formats::is_packed(result.format) && q.data.shape == q.shape && is_transposed(q.data);
  if (turned) {
    const TensorView stored = transposed(q.data);
    const problem::Matrix columns =
        arguments.rows(role.names.data, stored, {layout.data.dtype, stored.shape}, role.access);
    result.data = {columns.data, 1};
    result.column_bytes = columns.row_bytes;
    result.matrix_bytes = result.column_bytes * q.shape.back();
  } else if (role.weight && role.access == Access::read && has_matrices_apart(q.data)) {
    result.data = arguments.matrices(role.names.data, q.data, layout.data);
    result.matrix_bytes = q.data.strides[0] * size_of(q.data.dtype);
  } else {
    result.data = arguments.rows(role.names.data, q.data, layout.data, role.access);
    result.matrix_bytes = result.data.row_bytes * rows;
  }
  if (!batched) result.matrix_bytes = 0;
  if (factor.plain) return result;

  result.log2_block_rows = log2_of(block.rows);
  result.log2_block_columns = log2_of(block.columns);
  if (batched && block.rows > 0) result.matrix_scale_rows = formats::ceil_div(rows, block.rows);
  result.scale_grid = Geometry(q.shape, q.scheme).scale_grid;
  if (role.weight && q.shape.rank() == 3) expect_stacked_scales(q, layout, result);
  const problem::Scales scales = arguments.scales(role.names, q, layout, role.access);
  const problem::Array offset = arguments.offset(role.names, q, layout, role.access);
  result.scale = scales.scale;
  result.offset = offset ? offset : scales.zero_point;
  result.global_scale = scales.global_scale;
  return result;
}

}  // namespace narrowcast::api
