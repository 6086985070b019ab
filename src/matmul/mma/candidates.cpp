// Which mma kernels can run a product.
#include <array>

#include "matmul/expected_tiles.hpp"
#include "matmul/mma/family.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::matmul::mma {
namespace {

using problem::Operand;

// From this K on, a sum of int8 products could overflow int32.
constexpr uint32_t kInt32Columns = 1 << 17;

// A panel's scales are counted in 32 bits.
constexpr uint32_t kMostColumns = 1 << 28;

// Splitting K is for products that leave multiprocessors idle.
constexpr double kMostSplitBlocksEach = 4;

constexpr const char* kUnaligned = "rows do not start and end at multiples of 16 bytes; pad K";

// The copies take whole vectors of 16 bytes.
bool has_vectors(const problem::Linear& problem, const Operand& operand) {
  const uint64_t places =
      reinterpret_cast<uintptr_t>(operand.data.data) | operand.data.row_bytes | operand.matrix_bytes;
  return places % 16 == 0 && problem.k % (128 / operand.bits()) == 0;
}

Decoding decoding_of(const Operand& w) {
  return decoding_for(w.format, w.blockwise() ? 1 << w.log2_block_columns : -1, w.scale.dtype,
                      static_cast<bool>(w.offset));
}

const char* why_not_weight_only(const problem::Linear& problem) {
  if (decoding_of(problem.w[0]) == Decoding::none) {
    return "no tuned kernel decodes this weight; use a preset, or int4, int8, e4m3 or e2m1 in groups of 32 "
           "or more, with offsets only for the integers";
  }
  return problem.w[0].prepacked() ? nullptr : "the weight is not prepacked; pass it through prepack once";
}

const char* why_not_8_bits(const problem::Linear& problem, const Operand& operand, const DeviceFacts& facts) {
  if (operand.format != problem.a.format) return "the two sides have different formats; quantize both to one";
  if (operand.format == Format::e4m3fnuz && facts.native_fp8 != Format::e4m3fnuz)
    return "only gfx942 multiplies e4m3fnuz; use e4m3";
  if (operand.prepacked() || operand.transposed())
    return "the weight is prepacked or transposed; pass plain [N, K] rows";
  if (formats::is_tiled(operand.scale_grid.layout))
    return "the scales are tiled; use with_layout to make them row-major";
  return has_vectors(problem, operand) ? nullptr : kUnaligned;
}

// Null if the family has kernels for these operands.
const char* misfit(const problem::Linear& problem, const DeviceFacts& facts) {
  const Operand& last = problem.w[problem.projections() - 1];
  if (problem.k == 0 || problem.k > kMostColumns) return "K is over 2^28; split it";
  if (last.offset.dtype != problem.w[0].offset.dtype)
    return "the two weights' offsets have different types; give them one";
  if (!problem.a.quantized())
    return has_vectors(problem, problem.a) ? why_not_weight_only(problem) : kUnaligned;
  if (!problem.multiplies_codes())
    return "no 8-bit kernel takes this pair; dequantize a, and prepack the weight";
  for (const Operand* each : std::array<const Operand*, 3>{&problem.a, problem.w, &last}) {
    if (const char* why = why_not_8_bits(problem, *each, facts)) return why;
  }
  return nullptr;
}

}  // namespace

Kind kind_of(const problem::Linear& problem) {
  const Operand& a = problem.a;
  if (!a.quantized()) return {Loop::weight_only, a.values, decoding_of(problem.w[0])};
  const bool whole = a.format == Format::int8 && !problem.blockwise() && !a.offset && !problem.w[0].offset &&
                     problem.k < kInt32Columns;
  return {whole ? Loop::int32 : Loop::scaled, formats::storage_dtype(a.format)};
}

MatrixUnit matrix_unit_of(const DeviceFacts& facts) {
  const std::string_view target = facts.architecture;
  if (target.starts_with("sm_")) return MatrixUnit::mma_sync;
  if (target == "gfx90a" || target == "gfx942" || target == "gfx950") return MatrixUnit::mfma;
  if (target == "gfx1200" || target == "gfx1201") return MatrixUnit::wmma12;
  return target.starts_with("gfx11") ? MatrixUnit::wmma11 : MatrixUnit::none;
}

Decoding decoding_for(Format format, int group, DType scale, bool has_offset) {
  const Decoding decoding = kernels::decoding_for(format, group, scale, has_offset);
  if (decoding == Decoding::int4_by_16) return Decoding::none;
  return decoding == Decoding::banked_table ? Decoding::table : decoding;
}

uint32_t split_columns(const problem::Linear& problem, const Shape& shape, int splits) {
  return formats::round_up(formats::ceil_div(problem.k, splits), shape.step_columns());
}

const char* why_not(const problem::Linear& problem, const DeviceFacts& facts) {
  const char* why = misfit(problem, facts);
  return why != nullptr ? why : "a weight-only product has an 8-bit output; write floats, and quantize them";
}

void add_candidates(const problem::Linear& problem, const DeviceFacts& facts, std::vector<Candidate>& all) {
  if (misfit(problem, facts) != nullptr) return;
  const Kind kind = kind_of(problem);
  for (size_t index = 0; index < kInstances.size(); ++index) {
    if (kInstances[index].kind != kind) continue;
    const Shape shape = kInstances[index].shape_on(matrix_unit_of(facts));
    if (shape.tokens == 0 || (problem.batch_invariant && shape.slices > 1)) continue;
    LinearPlan plan{LinearPlan::Kernel::mma, static_cast<int>(shape.tokens),
                    static_cast<int>(shape.channels)};
    // A weight-only kernel has no code for an 8-bit output, and leaves that to the kernel that adds the
    // splits.
    if (kind.loop != Loop::weight_only || !formats::holds_codes(problem.out_dtype))
      all.push_back({.family = &kFamily, .plan = plan, .instance = index});
    if (problem.grouped || problem.batch_invariant) continue;
    const double tiles = ExpectedTiles(problem, plan).count;
    for (const int splits : {2, 3, 4, 6, 8}) {
      plan.cluster = splits;
      const uint64_t bytes =
          split_bytes(uint64_t{problem.batches} * problem.m * problem.projections(), problem.n, splits);
      if (formats::ceil_div(problem.k, split_columns(problem, shape, splits)) == splits &&
          bytes <= kMaxWorkspace && tiles * splits <= kMostSplitBlocksEach * facts.multiprocessors)
        all.push_back({.family = &kFamily, .plan = plan, .instance = index, .workspace = bytes});
    }
  }
}

}  // namespace narrowcast::matmul::mma
