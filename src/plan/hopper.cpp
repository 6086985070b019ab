// Which Hopper kernels can run a product, and their arguments.
#include "plan/hopper.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "narrowcast/plan/linear_instances.hpp"
#include "plan/linear_cost.hpp"

namespace narrowcast::plan {
namespace {

using formats::LinearProblem;
using formats::Operand;
using kernels::sm90::Decoding;
using kernels::sm90::Instance;
using kernels::sm90::kStep;
using kernels::sm90::Scaling;
using Kernel = LinearPlan::Kernel;

// From here on, a sum of int8 products could overflow int32.
constexpr uint32_t kInt32Steps = 1024;

// About what memory delivers between one kernel's last load and the next one's first.
constexpr uint64_t kPrefetchBytes = 4 << 20;

uint32_t step_count(const LinearProblem& problem) { return formats::ceil_div(problem.k, kStep); }

uint64_t weight_rows(const LinearProblem& problem) {
  const bool broadcast = problem.w[0].batch_bytes == 0 && problem.w[0].panels.per_batch == 0;
  return uint64_t{broadcast ? 1 : problem.batches} * problem.weights() * problem.n;
}

TensorMapSpec map_of(const formats::Matrix& matrix, uint64_t bytes, uint32_t rows, uint32_t batches) {
  // A lone row may have any stride, which TMA would refuse.
  const uint64_t pitch = rows == 1 && batches == 1 ? formats::round_up(bytes, 16) : matrix.row_bytes;
  return {matrix.data, {bytes, rows, batches}, {pitch, pitch * rows}};
}

TensorMapSpec map_of(const LinearProblem& problem, const Operand& operand, uint32_t rows) {
  return map_of(operand.data, uint64_t{problem.k} * operand.bits() / 8, rows,
                operand.batch_bytes == 0 ? 1 : problem.batches);
}

TensorMapSpec out_map(const LinearProblem& problem) {
  return map_of(problem.out, uint64_t{problem.n} * size_of(problem.out_dtype), problem.m, problem.batches);
}

// A box may begin up to a tile past the edge, and its corner is an int32.
bool tma_takes(const TensorMapSpec& map) {
  constexpr uint64_t kMaxStride = uint64_t{1} << 40;
  return reinterpret_cast<uintptr_t>(map.data) % 16 == 0 && map.strides[0] % 16 == 0 &&
         map.strides[0] >= map.sizes[0] && map.strides[0] < kMaxStride && map.strides[1] < kMaxStride &&
         std::max(map.sizes[0], map.sizes[1]) < INT32_MAX - 1024;
}

// Copied word by word, they would cost the largest tile 5%. Small tiles do better that way.
void box_scales(const LinearProblem& problem, uint32_t tokens, HopperLaunch& launch) {
  using kernels::sm90::kScaleSteps;
  const Operand& a = problem.a;
  if (a.row_shift != 0 || 1U << a.column_shift != kStep) return;
  const uint64_t rows = a.scale_row(problem.batches - 1, problem.m - 1) + 1;
  const bool by_token = a.scale_grid.column_stride == 1;
  if (!by_token && a.batch_scale_rows % 4 != 0 && problem.batches > 1) return;
  const uint64_t pitch =
      uint64_t{by_token ? a.scale_grid.row_stride : a.scale_grid.column_stride} * sizeof(float);
  TensorMapSpec map{a.scale.data, {step_count(problem), rows, 1}, {pitch, pitch}, kScaleSteps, tokens, true};
  if (!by_token) {
    std::swap(map.sizes[0], map.sizes[1]);
    std::swap(map.box_width, map.box_rows);
  }
  map.strides[1] *= map.sizes[1];
  if (!tma_takes(map)) return;
  launch.maps[4] = map;
  launch.args.scale_box = by_token ? kernels::sm90::ScaleBox::by_token : kernels::sm90::ScaleBox::by_step;
}

bool takes_8_bits(const LinearProblem& problem) {
  const auto takes = [&](const Operand& operand, uint32_t rows) {
    const bool fp32_scales = operand.scale && operand.scale.dtype == DType::fp32;
    return operand.quantized() && operand.format == problem.a.format && !operand.transposed() &&
           !operand.prepacked() && tma_takes(map_of(problem, operand, rows)) &&
           (fp32_scales || !problem.blockwise());
  };
  if (problem.k == 0 || !takes(problem.a, problem.m)) return false;
  for (uint32_t i = 0; i < problem.weights(); ++i) {
    if (!takes(problem.w[i], problem.n) || problem.w[i].shift) return false;
  }
  if (!problem.a.shift) return true;
  const bool alike = !problem.gated || (problem.w[0].batch_bytes == 0) == (problem.w[1].batch_bytes == 0);
  return !problem.blockwise() && alike && weight_sum_bytes(weight_rows(problem)) <= kMaxLinearWorkspace;
}

bool scaling_suits(const LinearProblem& problem, const Instance& instance) {
  if (instance.tokens > int64_t{1} << problem.a.row_shift && problem.a.row_shift != 0) return false;
  switch (instance.scaling) {
    case Scaling::none:
      return !problem.blockwise() &&
             (instance.format == Format::int8 ? step_count(problem) < kInt32Steps : problem.fast_accum);
    case Scaling::whole: return !problem.blockwise();
    case Scaling::coarse: return problem.blockwise() && problem.w[0].row_shift != 0;
    default: return problem.blockwise();
  }
}

Decoding decoding_of(const LinearProblem& problem) {
  const Operand& w = problem.w[0];
  if (problem.a.quantized() || !w.prepacked() || !tma_takes(map_of(problem, problem.a, problem.m)))
    return Decoding::none;
  // One decoding serves both weights.
  if (problem.gated && problem.w[1].shift.dtype != w.shift.dtype) return Decoding::none;
  return decoding_for(w.format, w.blockwise() ? 1 << w.column_shift : -1, w.scale.dtype,
                      w.shift ? w.shift.dtype : DType::none);
}

bool stores_suit(const LinearProblem& problem, const Instance& instance) {
  const bool weight_only = instance.decoding != Decoding::none;
  if (instance.narrow) return !(weight_only && problem.gated && instance.channels == formats::kPanelRows);
  const TensorMapSpec out = out_map(problem);
  if (weight_only) {
    const uint64_t bytes = reinterpret_cast<uintptr_t>(out.data) | out.strides[0] | out.sizes[0];
    return !problem.gated && !formats::holds_codes(problem.out_dtype) &&
           bytes % (2 * size_of(problem.out_dtype)) == 0;
  }
  // TMA cuts a store at a multiple of 16 bytes, and would write past a row that ends between two.
  return tma_takes(out) && out.sizes[0] % 16 == 0 && problem.out_dtype != DType::e4m3fnuz &&
         (!problem.gated || std::has_single_bit<uint32_t>(instance.channels));
}

uint32_t steps_of(const LinearProblem& problem, const Instance& instance) {
  const uint64_t k =
      problem.w[0].prepacked() ? uint64_t{problem.w[0].panels.units} * formats::kUnitColumns : problem.k;
  return (k + instance.depth() - 1) / instance.depth();
}

TensorMapSpec boxed(TensorMapSpec map, uint32_t bytes, uint32_t rows) {
  map.box_width = bytes;
  map.box_rows = rows;
  return map;
}

void add_8_bit_arguments(const LinearProblem& problem, const LinearPlan& plan, std::byte* workspace,
                         HopperLaunch& launch) {
  const uint32_t channels = std::min(plan.channels / problem.weights(), problem.n);
  for (uint32_t i = 0; i < problem.weights(); ++i)
    launch.maps[1 + i] = boxed(map_of(problem, problem.w[i], problem.n), kStep, channels);
  launch.args.stage_bytes += channels * problem.weights() * kStep;
  if (plan.kernel == Kernel::wide) {
    const uint32_t bytes =
        std::min(128U, kernels::sm90::patch_columns(plan.channels) * size_of(problem.out_dtype));
    launch.maps[3] = boxed(out_map(problem), bytes, kernels::sm90::kPatchRows);
    if (plan.tokens > 128) box_scales(problem, plan.tokens, launch);
  }
  if (!problem.a.shift) return;
  auto* sums = reinterpret_cast<float*>(workspace + -reinterpret_cast<uintptr_t>(workspace) % sizeof(float));
  const auto rows = static_cast<uint32_t>(weight_rows(problem));
  launch.args.weight_sums = sums;
  launch.weight_sums = {{problem.w[0], problem.w[1]}, sums, problem.weights(), rows, problem.n, problem.k};
}

}  // namespace

Decoding decoding_for(Format format, int group, DType scale, DType shift) {
  // Small scales have a decoder of their own.
  const bool small_scales = group > 0 && scale == DType::e4m3;
  for (const Decoding decoding :
       {Decoding::int4, Decoding::int8, Decoding::e4m3, Decoding::e2m1, Decoding::nvfp4, Decoding::hif8}) {
    const kernels::sm90::DecodingFacts facts = facts_of(decoding);
    const bool blocks_suit =
        decoding == Decoding::nvfp4
            ? small_scales && group == 16
            : !small_scales && (group < 0 || (facts.group > 0 && std::cmp_greater_equal(group, facts.group)));
    if (facts.format == format && blocks_suit && (facts.shifts || shift == DType::none)) return decoding;
  }
  return Decoding::none;
}

void add_hopper_candidates(const LinearProblem& problem, std::vector<Candidate>& all) {
  const Decoding decoding = decoding_of(problem);
  if (decoding == Decoding::none && !takes_8_bits(problem)) return;
  for (size_t index = 0; index < kHopperInstances.size(); ++index) {
    const Instance& instance = kHopperInstances[index];
    if (instance.decoding != decoding || instance.values != problem.a.values ||
        instance.format != problem.w[0].format)
      continue;
    if ((decoding == Decoding::none && !scaling_suits(problem, instance)) || !stores_suit(problem, instance))
      continue;
    const LinearPlan first{instance.narrow ? Kernel::narrow : Kernel::wide, instance.tokens,
                           instance.channels, 1};
    if (std::ranges::find(all, first, &Candidate::plan) != all.end()) continue;
    for (const int cluster : {1, 2, 3, 4, 6, 8}) {
      if (std::cmp_less_equal(cluster, instance.narrow ? steps_of(problem, instance) : 2))
        all.push_back({{first.kernel, first.tokens, first.channels, cluster}, index});
    }
  }
}

HopperLaunch make_hopper(const LinearProblem& problem, const Candidate& candidate, std::byte* workspace,
                         const DeviceFacts& facts, const Choices& choices) {
  const LinearPlan& plan = candidate.plan;
  const Instance& instance = kHopperInstances[candidate.instance];
  const bool paired = !instance.narrow && plan.cluster == 2;
  HopperLaunch launch{.instance = candidate.instance};
  kernels::sm90::Args& args = launch.args;
  args.problem = problem;
  args.order = tile_order(problem, plan);
  args.steps = steps_of(problem, instance);
  args.cluster = plan.cluster;
  const uint32_t resident = std::max(facts.multiprocessors / plan.cluster, 1);
  args.clusters = instance.narrow ? args.order.count : std::min(args.order.count, resident);
  launch.blocks = args.clusters * plan.cluster;

  // Boxes are no taller than their tensors, since TMA is slow to fill rows with zeros.
  const uint32_t tokens = paired ? plan.tokens : std::min<uint32_t>(plan.tokens, problem.m);
  launch.maps[0] = boxed(map_of(problem, problem.a, problem.m), kStep, paired ? tokens / 2 : tokens);
  args.stage_bytes = tokens * kStep;
  if (instance.decoding == Decoding::none) add_8_bit_arguments(problem, plan, workspace, launch);

  if (facts.dependent_launch && !choices.plain_launch) {
    const uint64_t bytes_a_step = weight_rows(problem) * instance.depth() * problem.w[0].bits() / 8;
    args.prefetch_steps = kPrefetchBytes / (bytes_a_step * (instance.narrow ? plan.cluster : 1));
  }
  return launch;
}

}  // namespace narrowcast::plan
