#include "narrowcast/plan/linear.hpp"

#include <algorithm>
#include <bit>
#include <string>

#include "narrowcast/plan/linear_instances.hpp"
#include "plan/linear_cost.hpp"

namespace narrowcast::plan {
namespace {

using formats::LinearProblem;
using formats::Operand;
using kernels::Staged;
using kernels::sm90::kStep;
using kernels::sm90::Scaling;
using Kernel = LinearPlan::Kernel;

// From here on, a sum of int8 products could overflow int32.
constexpr uint32_t kInt32Steps = 1024;

// About what memory delivers between one kernel's last load and the next one's first.
constexpr uint64_t kPrefetchBytes = 4 << 20;

Staged staged_as(const LinearProblem& problem, const DeviceFacts& facts) {
  const Format format = problem.a.format;
  if (!problem.a.quantized() || format != problem.w[0].format) return Staged::halves;
  if (format == Format::int8) return Staged::int8;
  return facts.multiplies(format) ? Staged::fp8 : Staged::halves;
}

uint32_t step_count(const LinearProblem& problem) { return formats::ceil_div(problem.k, kStep); }

uint64_t weight_rows(const LinearProblem& problem) {
  return uint64_t{problem.w[0].batch_bytes == 0 ? 1 : problem.batches} * problem.weights() * problem.n;
}

TensorMapSpec map_of(const formats::Matrix& matrix, uint64_t bytes, uint32_t rows, uint32_t batches) {
  // A lone row may have any stride, which TMA would refuse.
  const uint64_t pitch = rows == 1 && batches == 1 ? formats::round_up(bytes, 16) : matrix.row_bytes;
  return {matrix.data, {bytes, rows, batches}, {pitch, pitch * rows}};
}

TensorMapSpec map_of(const LinearProblem& problem, const Operand& operand, uint32_t rows) {
  return map_of(operand.data, problem.k, rows, operand.batch_bytes == 0 ? 1 : problem.batches);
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
  const uint64_t pitch = uint64_t{by_token ? a.scale_grid.row_stride : a.scale_grid.column_stride} * sizeof(float);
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

bool hopper_takes(const LinearProblem& problem) {
  const auto takes = [&](const Operand& operand, uint32_t rows) {
    const bool fp32_scales = operand.scale && operand.scale.dtype == DType::fp32;
    return operand.quantized() && operand.format == problem.a.format && !operand.transposed() &&
           tma_takes(map_of(problem, operand, rows)) && (fp32_scales || !problem.blockwise());
  };
  if (problem.k == 0 || !takes(problem.a, problem.m)) return false;
  for (uint32_t i = 0; i < problem.weights(); ++i) {
    if (!takes(problem.w[i], problem.n) || problem.w[i].shift) return false;
  }
  if (!problem.a.shift) return true;
  const bool alike = !problem.gated || (problem.w[0].batch_bytes == 0) == (problem.w[1].batch_bytes == 0);
  return !problem.blockwise() && alike && weight_sum_bytes(weight_rows(problem)) <= kMaxLinearWorkspace;
}

bool scaling_suits(const LinearProblem& problem, const kernels::sm90::Instance& instance) {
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

void add_hopper_candidates(const LinearProblem& problem, std::vector<Candidate>& all) {
  // TMA cuts a store at a multiple of 16 bytes, and would write past a row that ends between two.
  const TensorMapSpec out = out_map(problem);
  const bool tma_stores = tma_takes(out) && out.sizes[0] % 16 == 0 && problem.out_dtype != DType::e4m3fnuz;
  for (size_t index = 0; index < kHopperInstances.size(); ++index) {
    const kernels::sm90::Instance& instance = kHopperInstances[index];
    if (instance.format != problem.a.format || !scaling_suits(problem, instance)) continue;
    const auto add = [&](Kernel kernel, int cluster) {
      const LinearPlan plan{kernel, instance.tokens, instance.channels, cluster};
      if (std::ranges::find(all, plan, &Candidate::plan) == all.end()) all.push_back({plan, index});
    };
    if (instance.narrow) {
      for (const uint32_t cluster : {1, 2, 3, 4, 6, 8}) {
        if (cluster <= step_count(problem)) add(Kernel::narrow, static_cast<int>(cluster));
      }
    } else if (tma_stores && (!problem.gated || std::has_single_bit<uint32_t>(instance.channels))) {
      add(Kernel::wide, 1);
      add(Kernel::wide, 2);
    }
  }
}

std::string type_of(const Operand& operand) {
  if (!operand.quantized()) return std::string(name(operand.values));
  const auto size = [](int shift) { return shift == 31 ? std::string("all") : std::to_string(1 << shift); };
  return std::string(name(operand.format)) + "/" + size(operand.row_shift) + "x" + size(operand.column_shift) +
         (operand.shift ? "/shifted" : "");
}

}  // namespace

std::vector<Candidate> candidates(const LinearProblem& problem, const DeviceFacts& facts) {
  std::vector<Candidate> all;
  all.reserve(64);
  if (facts.hopper && hopper_takes(problem)) add_hopper_candidates(problem, all);
  for (size_t index = 0; index < kPortableInstances.size(); ++index) {
    const auto& [staged, tokens, channels] = kPortableInstances[index];
    if (staged == staged_as(problem, facts)) all.push_back({{Kernel::portable, tokens, channels}, index});
  }
  for (Candidate& candidate : all) candidate.microseconds = estimate_microseconds(problem, candidate, facts);
  return all;
}

// Tuning tables store these words.
TuningKey tuning_key(const LinearProblem& problem, const DeviceFacts& facts) {
  std::string types = type_of(problem.a) + " " + type_of(problem.w[0]) + " ";
  types += name(problem.out_dtype);
  if (problem.gated) types += " gated";
  if (problem.fast_accum) types += " fast_accum";
  if (problem.batches > 1) types += " batches=" + std::to_string(problem.batches);
  return {facts.name, types, problem.n, problem.k};
}

Launch<kernels::PortableArgs> make_portable(const LinearProblem& problem, const Candidate& candidate) {
  const kernels::TileOrder order = tile_order(problem, candidate.plan);
  return {candidate.instance, kernels::kPortableThreads, {{.blocks = order.count}, order, problem}};
}

HopperLaunch make_hopper(const LinearProblem& problem, const Candidate& candidate, std::byte* workspace,
                         const DeviceFacts& facts, const Choices& choices) {
  const LinearPlan& plan = candidate.plan;
  const bool wide = plan.kernel == Kernel::wide;
  const bool paired = wide && plan.cluster == 2;
  HopperLaunch launch{.instance = candidate.instance};
  kernels::sm90::Args& args = launch.args;
  args.problem = problem;
  args.order = tile_order(problem, plan);
  args.cluster = plan.cluster;
  const uint32_t resident = std::max(facts.multiprocessors / plan.cluster, 1);
  args.clusters = wide ? std::min(args.order.count, resident) : args.order.count;
  launch.blocks = args.clusters * plan.cluster;

  // Boxes are no taller than their tensors, since TMA is slow to fill rows with zeros.
  const auto boxed = [](TensorMapSpec map, uint32_t bytes, uint32_t rows) {
    map.box_width = bytes;
    map.box_rows = rows;
    return map;
  };
  const uint32_t tokens = paired ? plan.tokens : std::min<uint32_t>(plan.tokens, problem.m);
  const uint32_t channels = std::min(plan.channels / problem.weights(), problem.n);
  launch.maps[0] = boxed(map_of(problem, problem.a, problem.m), kStep, paired ? tokens / 2 : tokens);
  for (uint32_t i = 0; i < problem.weights(); ++i)
    launch.maps[1 + i] = boxed(map_of(problem, problem.w[i], problem.n), kStep, channels);
  if (wide) {
    const uint32_t bytes = std::min(128U, kernels::sm90::patch_columns(plan.channels) * size_of(problem.out_dtype));
    launch.maps[3] = boxed(out_map(problem), bytes, kernels::sm90::kPatchRows);
    if (plan.tokens > 128) box_scales(problem, plan.tokens, launch);
  }
  args.stage_bytes = (tokens + channels * problem.weights()) * kStep;

  if (facts.dependent_launch && !choices.plain_launch) {
    const uint64_t bytes_a_step = weight_rows(problem) * kStep * (wide ? 1 : plan.cluster);
    args.prefetch_steps = kPrefetchBytes / bytes_a_step;
  }
  if (problem.a.shift) {
    auto* sums = reinterpret_cast<float*>(workspace + -reinterpret_cast<uintptr_t>(workspace) % sizeof(float));
    const auto rows = static_cast<uint32_t>(weight_rows(problem));
    args.weight_sums = sums;
    launch.weight_sums = {{problem.w[0], problem.w[1]}, sums, problem.weights(), rows, problem.n, problem.k};
  }
  return launch;
}

}  // namespace narrowcast::plan
