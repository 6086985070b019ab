#include "narrowcast/plan/linear.hpp"

#include <algorithm>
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
  const bool tma_stores = tma_takes(out_map(problem)) && problem.out_dtype != DType::e4m3fnuz;
  for (size_t index = 0; index < kHopperInstances.size(); ++index) {
    const kernels::sm90::Instance& instance = kHopperInstances[index];
    if (instance.format != problem.a.format || !scaling_suits(problem, instance)) continue;
    const auto add = [&](Kernel kernel, int cluster) {
      const LinearPlan plan{kernel, instance.tokens, instance.channels, cluster};
      all.push_back({plan, index});
    };
    if (instance.narrow) {
      for (const uint32_t cluster : {1, 2, 3, 4, 6, 8}) {
        if (cluster <= step_count(problem)) add(Kernel::narrow, static_cast<int>(cluster));
      }
    } else if (tma_stores && (!problem.gated || instance.channels == 2 * kernels::sm90::kPatchColumns)) {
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
  if (choices.threads) args.order.band = std::min<uint32_t>(args.order.down, choices.threads);
  args.knobs = choices.packs;
  args.cluster = plan.cluster;
  const uint32_t resident = std::max(facts.multiprocessors / plan.cluster, 1);
  launch.blocks = (wide ? std::min(args.order.count, resident) : args.order.count) * plan.cluster;

  // Boxes are no taller than their tensors, since TMA is slow to fill rows with zeros.
  const auto boxed = [](TensorMapSpec map, uint32_t bytes, uint32_t rows) {
    map.box_bytes = bytes;
    map.box_rows = rows;
    return map;
  };
  const uint32_t tokens = paired ? plan.tokens : std::min<uint32_t>(plan.tokens, problem.m);
  const uint32_t channels = std::min(plan.channels / problem.weights(), problem.n);
  launch.maps[0] = boxed(map_of(problem, problem.a, problem.m), kStep, paired ? tokens / 2 : tokens);
  for (uint32_t i = 0; i < problem.weights(); ++i)
    launch.maps[1 + i] = boxed(map_of(problem, problem.w[i], problem.n), kStep, channels);
  if (wide) {
    const uint32_t bytes = std::min(128U, kernels::sm90::kPatchColumns * size_of(problem.out_dtype));
    launch.maps[3] = boxed(out_map(problem), bytes, kernels::sm90::kPatchRows);
  }
  args.stage_bytes = (tokens + channels * problem.weights()) * kStep;

  if (facts.dependent_launch && !choices.plain_launch) {
    const uint64_t bytes_a_step = weight_rows(problem) * kStep * (wide ? 1 : plan.cluster);
    args.prefetch_steps = (uint64_t{choices.partials ? choices.partials - 1U : wide ? 2U : 8U} << 20) / bytes_a_step;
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
