#include "matmul/sm90/arguments.hpp"

#include <algorithm>
#include <utility>

#include "plan/quantize_args.hpp"

namespace narrowcast::matmul::sm90 {
namespace {

using kernels::sm90::kScaleSteps;
using kernels::sm90::kStep;
using kernels::sm90::kSubtileRows;
using kernels::sm90::ScaleBox;

// About what memory delivers between one kernel's last load and the next one's first.
constexpr uint64_t kPrefetchBytes = 4 << 20;

TensorMapSpec map_of(const problem::Matrix& data, uint64_t bytes, uint64_t rows, uint32_t matrices,
                     uint64_t matrix_bytes) {
  // A lone row may have any stride, and so may a lone matrix, which TMA would refuse.
  const uint64_t pitch = rows == 1 && matrices == 1 ? formats::round_up(bytes, 16) : data.row_bytes;
  return {.address = reinterpret_cast<uintptr_t>(data.data),
          .sizes = {bytes, rows, matrices},
          .strides = {pitch, matrices == 1 ? pitch : matrix_bytes}};
}

TensorMapSpec boxed(TensorMapSpec map, uint32_t bytes, uint32_t rows) {
  map.box_width = bytes;
  map.box_rows = rows;
  return map;
}

// The map that kernels::sm90::output_origin describes. No box ever touches the rows before the output.
TensorMapSpec clippable(TensorMapSpec map) {
  map.address -= kSubtileRows * map.strides[0];
  map.sizes = {map.sizes[0], kSubtileRows, map.sizes[1] + 1};
  return map;
}

TensorMapSpec subtile_map(const problem::Linear& problem, const Instance& instance) {
  const uint32_t bytes = kernels::sm90::subtile_columns(instance.channels) * size_of(problem.out_dtype);
  return boxed(clippable(output_map(problem)), std::min(128U, bytes), kSubtileRows);
}

// Copied word by word, the activations' scales would cost the largest tile 5%. Small tiles do better that
// way.
void load_scales_by_tma(const problem::Linear& problem, uint32_t tokens, Launch& launch) {
  const problem::Operand& a = problem.a;
  if (a.log2_block_rows != 0 || 1U << a.log2_block_columns != kStep) return;
  const uint64_t rows = a.scale_row(problem.batches - 1, problem.m - 1) + 1;
  const bool by_token = a.scale_grid.column_stride == 1;
  if (!by_token && a.matrix_scale_rows % 4 != 0 && problem.batches > 1) return;
  const uint64_t pitch =
      uint64_t{by_token ? a.scale_grid.row_stride : a.scale_grid.column_stride} * sizeof(float);
  TensorMapSpec map{.address = reinterpret_cast<uintptr_t>(a.scale.data),
                    .sizes = {launch.args.steps, rows, 1},
                    .strides = {pitch, pitch},
                    .box_width = kScaleSteps,
                    .box_rows = tokens,
                    .words = true};
  if (!by_token) {
    std::swap(map.sizes[0], map.sizes[1]);
    std::swap(map.box_width, map.box_rows);
  }
  map.strides[1] *= map.sizes[1];
  if (!tma_takes(map)) return;
  launch.a_scales = map;
  launch.args.scale_box = by_token ? ScaleBox::by_token : ScaleBox::by_step;
}

void add_8_bit_arguments(const problem::Linear& problem, const Instance& instance, std::byte* workspace,
                         Launch& launch) {
  const uint32_t boxes = instance.shares_weights() && launch.args.cluster > 1 ? 2 : problem.projections();
  const uint32_t channels = std::min(instance.channels / boxes, problem.n);
  for (uint32_t i = 0; i < problem.projections(); ++i)
    launch.w[i] = boxed(operand_map(problem, problem.w[i], problem.n), kStep, channels);
  launch.args.stage_bytes += channels * boxes * kStep;
  if (!instance.split_k) {
    launch.out = subtile_map(problem, instance);
    if (instance.tokens > 128) load_scales_by_tma(problem, instance.tokens, launch);
  }
  if (!problem.a.offset && !has_weight_offset(problem)) return;
  auto* sums = reinterpret_cast<float*>(workspace + -reinterpret_cast<uintptr_t>(workspace) % sizeof(float));
  if (!problem.a.offset) {
    launch.args.token_sums = sums;
    launch.weight_sums = {.w = {problem.a},
                          .sums = sums,
                          .rows = static_cast<uint32_t>(token_rows(problem)),
                          .n = problem.m,
                          .k = problem.k};
    return;
  }
  launch.args.weight_sums = sums;
  launch.weight_sums = {.w = {problem.w[0], problem.w[1]},
                        .sums = sums,
                        .projections = problem.projections(),
                        .rows = static_cast<uint32_t>(weight_rows(problem)),
                        .n = problem.n,
                        .k = problem.k};
}

void add_grouped_arguments(const problem::Linear& problem, const Instance& instance, const DeviceFacts& facts,
                           Launch& launch) {
  kernels::sm90::Args& args = launch.args;
  args.grouped = grouped_schedule_of(problem, instance);
  const uint32_t resident = facts.multiprocessors * (instance.split_k ? 2 : 1);
  args.clusters = args.cluster > 1 ? args.grouped.limit : std::min(args.grouped.limit, resident);
  launch.blocks = args.clusters * args.cluster;
  // Blocks that start early would pair up on the first multiprocessors to come free, and leave the others
  // idle.
  if (launch.blocks <= usable_multiprocessors(args.cluster, facts))
    launch.least_shared_bytes = facts.shared_bytes_per_multiprocessor / 2;
  const uint32_t rows = problem.segments.input_rows;
  if (problem.segments.sources == nullptr)
    launch.a = boxed(operand_map(problem, problem.a, rows), kStep, std::min(kernels::sm90::kTokenRun, rows));
  if (instance.weight_only()) return;
  const uint32_t channels = std::min<uint32_t>(instance.channels / 2, problem.n);
  for (uint32_t i = 0; i < problem.projections(); ++i) {
    launch.w[i] = boxed(operand_map(problem, problem.w[i], problem.n), kStep, channels);
    launch.w[i].reads_ahead = instance.split_k;
  }
  args.stage_bytes = channels * kStep;
  if (args.problem.requantized.scales != nullptr) {
    launch.out =
        boxed(clippable(map_of(problem.requantized.codes, problem.n, problem.m, 1, 0)), 128, kSubtileRows);
    args.scale_rule = plan::quantize_args({.scheme = presets::fp8_group128}).rule;
  } else if (!instance.split_k) {
    launch.out = subtile_map(problem, instance);
  }
}

}  // namespace

TensorMapSpec operand_map(const problem::Linear& problem, const problem::Operand& operand, uint32_t rows) {
  return map_of(operand.data, uint64_t{problem.k} * operand.bits() / 8, rows,
                operand.matrix_bytes == 0 ? 1 : problem.batches, operand.matrix_bytes);
}

TensorMapSpec output_map(const problem::Linear& problem) {
  const uint64_t rows = uint64_t{problem.batches - 1} * problem.out_matrix_rows + problem.m;
  return map_of(problem.out, uint64_t{problem.n} * size_of(problem.out_dtype), rows, 1, 0);
}

// A box may begin up to a tile past the edge, and its origin is an int32.
bool tma_takes(const TensorMapSpec& map) {
  constexpr uint64_t kMaxStride = uint64_t{1} << 40;
  return (map.address | map.strides[0] | map.strides[1]) % 16 == 0 && map.strides[0] >= map.sizes[0] &&
         std::max(map.strides[0], map.strides[1]) < kMaxStride &&
         std::max(map.sizes[0], map.sizes[1]) < INT32_MAX - 1024;
}

bool has_weight_offset(const problem::Linear& problem) {
  return problem.w[0].offset || (problem.gated && problem.w[1].offset);
}

uint64_t token_rows(const problem::Linear& problem) {
  return uint64_t{problem.a.matrix_bytes == 0 ? 1 : problem.batches} * problem.m;
}

uint64_t weight_rows(const problem::Linear& problem) {
  const bool shared = problem.w[0].matrix_bytes == 0 && problem.w[0].panels.per_matrix == 0;
  return uint64_t{shared ? 1 : problem.batches} * problem.projections() * problem.n;
}

uint32_t step_count(const problem::Linear& problem, const Instance& instance) {
  const uint64_t k =
      problem.w[0].prepacked() ? uint64_t{problem.w[0].panels.units} * formats::kUnitColumns : problem.k;
  return (k + instance.depth() - 1) / instance.depth();
}

kernels::DenseSchedule schedule_of(const problem::Linear& problem, const Instance& instance,
                                   uint32_t cluster) {
  const uint32_t down = instance.shares_weights() ? cluster : 1;
  const uint32_t across = instance.split_k ? 1 : cluster / down;
  return {problem, instance.tokens * down, instance.channels / problem.projections() * across};
}

kernels::GroupedSchedule grouped_schedule_of(const problem::Linear& problem, const Instance& instance) {
  // Tokens are the MMA's rows only in the larger 8-bit tile.
  const uint32_t granule = instance.weight_only() || instance.split_k ? 16 : 64;
  return {problem, static_cast<uint32_t>(instance.tokens), instance.channels / problem.projections(),
          granule};
}

Launch make_launch(const problem::Linear& problem, const Candidate& candidate, std::byte* workspace,
                   const DeviceFacts& facts, bool dependent) {
  const LinearPlan& plan = candidate.plan;
  const Instance& instance = kInstances[candidate.instance];
  const bool shares_tokens = !instance.split_k && !instance.shares_weights() && plan.cluster == 2;
  Launch launch;
  kernels::sm90::Args& args = launch.args;
  args.problem = problem;
  if (!candidate.requantizes) args.problem.requantized = {};
  if (!problem.gated) args.problem.w[1] = problem.w[0];
  args.steps = step_count(problem, instance);
  args.cluster = plan.cluster;
  const problem::Weight& w = problem.w[0];
  if (w.blockwise()) args.group_scale_bytes = formats::kPanelRows * size_of(w.scale.dtype);
  if (w.offset) args.group_offset_bytes = formats::kPanelRows * size_of(w.offset.dtype);
  if (problem.grouped) {
    add_grouped_arguments(problem, instance, facts, launch);
    return launch;
  }
  args.schedule = schedule_of(problem, instance, plan.cluster);
  const uint32_t resident = std::max(facts.multiprocessors / plan.cluster, 1);
  args.clusters = instance.split_k ? args.schedule.count : std::min(args.schedule.count, resident);
  launch.blocks = args.clusters * plan.cluster;

  // Boxes are no taller than their tensors, since TMA is slow to fill rows with zeros.
  const uint32_t tokens = shares_tokens ? plan.tokens : std::min<uint32_t>(plan.tokens, problem.m);
  launch.a = boxed(operand_map(problem, problem.a, problem.m), kStep, shares_tokens ? tokens / 2 : tokens);
  args.stage_bytes = tokens * kStep;
  if (!instance.weight_only()) add_8_bit_arguments(problem, instance, workspace, launch);

  if (dependent) {
    const uint64_t bytes_a_step = weight_rows(problem) * instance.depth() * problem.w[0].bits() / 8;
    args.prefetch_steps = kPrefetchBytes / (bytes_a_step * (instance.split_k ? plan.cluster : 1));
  }
  return launch;
}

}  // namespace narrowcast::matmul::sm90
