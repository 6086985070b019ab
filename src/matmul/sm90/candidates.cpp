// Which sm90 kernels can run a product.
#include <algorithm>
#include <bit>
#include <utility>

#include "matmul/sm90/arguments.hpp"
#include "matmul/sm90/family.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::matmul::sm90 {
namespace {

using problem::Operand;

// From this many steps on, a sum of int8 products could overflow int32.
constexpr uint32_t kInt32Steps = 1024;

constexpr uint32_t kMostSplitTiles = 2048;

// The grouped kernels gather whole vectors of 16 bytes, and count a row's bytes in 32 bits.
bool loads(const problem::Linear& problem, const Operand& operand, uint32_t rows) {
  return tma_takes(operand_map(problem, operand, rows)) &&
         (!problem.grouped ||
          (operand.data.row_bytes < INT32_MAX && problem.k % (128 / operand.bits()) == 0));
}

bool takes_8_bits(const problem::Linear& problem) {
  const auto takes = [&](const Operand& operand, uint32_t rows) {
    const bool fp32_scales = operand.scale && operand.scale.dtype == DType::fp32;
    return operand.quantized() && operand.format == problem.a.format && !operand.transposed() &&
           !operand.prepacked() && loads(problem, operand, rows) && (fp32_scales || !problem.blockwise());
  };
  if (problem.k == 0 || !problem.multiplies_codes() || !takes(problem.a, problem.input_rows())) return false;
  for (uint32_t i = 0; i < problem.projections(); ++i) {
    if (!takes(problem.w[i], problem.n)) return false;
  }
  // The workspace for the tokens' sums is optional, so a batch-invariant product cannot count on it.
  if (has_weight_offset(problem))
    return !problem.a.offset && !problem.blockwise() && !problem.grouped && !problem.batch_invariant &&
           weight_sum_bytes(token_rows(problem)) <= kMaxWorkspace;
  if (!problem.a.offset) return true;
  const bool alike = !problem.gated || (problem.w[0].matrix_bytes == 0) == (problem.w[1].matrix_bytes == 0);
  return !problem.blockwise() && alike && weight_sum_bytes(weight_rows(problem)) <= kMaxWorkspace;
}

bool promotion_suits(const problem::Linear& problem, const Instance& instance) {
  if (instance.weight_only())
    return !problem.a.quantized() || instance.promotion != Promotion::none || problem.fast_accum;
  // A tile must not cut across the tiles that the activations' scales are for.
  if (problem.a.log2_block_rows != 0 && instance.tokens > int64_t{1} << problem.a.log2_block_rows)
    return false;
  switch (instance.promotion) {
    case Promotion::none:
      return !problem.blockwise() &&
             (instance.format == Format::int8 ? step_count(problem, instance) < kInt32Steps
                                              : problem.fast_accum);
    case Promotion::unscaled: return !problem.blockwise();
    case Promotion::tile_scaled: return problem.blockwise() && problem.w[0].log2_block_rows != 0;
    case Promotion::channel_scaled: break;
  }
  return problem.blockwise();
}

// The weight's codes must be exact in e4m3, and the tokens' scales must wait for the epilogue.
bool takes_fp8_by_4_bits(const problem::Linear& problem) {
  const Operand& a = problem.a;
  const Operand& w = problem.w[0];
  const bool int4 = w.format == Format::int4 && !w.offset && w.log2_block_columns >= 7 &&
                    formats::holds_floats(w.scale.dtype);
  return a.format == Format::e4m3 && !a.blockwise() && !a.offset && (int4 || w.row_exponents != nullptr);
}

Decoding decoding_of(const problem::Linear& problem) {
  const Operand& w = problem.w[0];
  if (!w.prepacked() || !loads(problem, problem.a, problem.input_rows()) ||
      (problem.a.quantized() && !takes_fp8_by_4_bits(problem)))
    return Decoding::none;
  // One decoding serves both weights.
  if (problem.gated && problem.w[1].offset.dtype != w.offset.dtype) return Decoding::none;
  return kernels::decoding_for(w.format, w.blockwise() ? 1 << w.log2_block_columns : -1, w.scale.dtype,
                               static_cast<bool>(w.offset));
}

// Their epilogues write floats, and read scales of 16 or 32 bits.
bool grouped_kernels_suit(const problem::Linear& problem) {
  const auto suits = [&](const Operand& operand) {
    return operand.blockwise() || !operand.scale || formats::holds_floats(operand.scale.dtype);
  };
  return !problem.a.offset && !formats::holds_codes(problem.out_dtype) && suits(problem.a) &&
         suits(problem.w[0]);
}

bool epilogue_suits(const problem::Linear& problem, const Instance& instance) {
  // A tile of one panel cannot be half gate and half up projection.
  if (instance.split_k && !(instance.grouped && instance.weight_only()))
    return !(instance.weight_only() && problem.gated && instance.channels == formats::kPanelRows);
  const TensorMapSpec out = output_map(problem);
  if (instance.weight_only()) {
    // A thread stores two channels at once.
    return (!problem.gated || instance.grouped) && !formats::holds_codes(problem.out_dtype) &&
           (out.address | out.strides[0] | out.sizes[0]) % (2 * size_of(problem.out_dtype)) == 0;
  }
  // TMA clips a store at a multiple of 16 bytes, and would write past a row that ends between two.
  return tma_takes(out) && out.sizes[0] % 16 == 0 && problem.out_dtype != DType::e4m3fnuz &&
         (!problem.gated || std::has_single_bit<uint32_t>(instance.channels));
}

bool requantizes(const problem::Linear& problem, const Instance& instance) {
  return problem.requantized.scales != nullptr && instance.promotion == Promotion::tile_scaled &&
         !instance.split_k && problem.gated && problem.out_dtype == DType::bf16 && problem.n % 64 == 0;
}

uint32_t largest_cluster(const problem::Linear& problem, const Instance& instance) {
  if (!instance.split_k) return instance.grouped ? 1 : 2;
  if (problem.batch_invariant) return 1;
  // Splitting K takes a cluster for every tile that any routing could have, and most of those go unused.
  if (instance.grouped && grouped_schedule_of(problem, instance).limit > kMostSplitTiles) return 1;
  return step_count(problem, instance);
}

}  // namespace

void add_candidates(const problem::Linear& problem, const DeviceFacts& facts, std::vector<Candidate>& all) {
  const Decoding decoding = decoding_of(problem);
  if (decoding == Decoding::none && !takes_8_bits(problem)) return;
  if (problem.grouped && !grouped_kernels_suit(problem)) return;
  const bool sums_tokens = decoding == Decoding::none && has_weight_offset(problem);
  for (size_t index = 0; index < kInstances.size(); ++index) {
    const Instance& instance = kInstances[index];
    const bool types_suit = instance.weight_only()
                                ? instance.values == (problem.a.quantized() ? DType::e4m3 : problem.a.values)
                                : instance.format == problem.w[0].format;
    if (instance.decoding != decoding || !types_suit || instance.grouped != problem.grouped) continue;
    if (!promotion_suits(problem, instance) || !epilogue_suits(problem, instance)) continue;
    if (problem.batch_invariant && instance.k_slices > 1) continue;
    LinearPlan plan{instance.split_k ? LinearPlan::Kernel::narrow : LinearPlan::Kernel::wide, instance.tokens,
                    instance.channels};
    if (std::ranges::find(all, plan, &Candidate::plan) != all.end()) continue;
    for (const int cluster : {1, 2, 3, 4, 6, 8}) {
      plan.cluster = cluster;
      if (cluster <= facts.largest_cluster &&
          std::cmp_less_equal(cluster, largest_cluster(problem, instance)))
        all.push_back({.family = &kFamily,
                       .plan = plan,
                       .instance = index,
                       .requantizes = requantizes(problem, instance),
                       .workspace = sums_tokens ? weight_sum_bytes(token_rows(problem)) : 0});
    }
  }
}

}  // namespace narrowcast::matmul::sm90
