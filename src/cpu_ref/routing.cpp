// Choosing experts, sorting by them and combining their rows. The scores are in double precision.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "cpu_ref/loops.hpp"
#include "cpu_ref/reference.hpp"

namespace narrowcast::cpu_ref {
namespace {

using Indices = std::vector<uint32_t>;

Indices up_to(uint32_t count) {
  Indices indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

// The highest rank first, NaN last, and equals by their index.
void sort_by_rank(std::span<uint32_t> indices, const std::vector<float>& ranks) {
  std::ranges::sort(indices, {}, [&](uint32_t index) {
    const bool nan = std::isnan(ranks[index]);
    return std::tuple(nan, nan ? 0 : -ranks[index], index);
  });
}

std::vector<double> scores_of(RouterScore score, const std::vector<float>& logits) {
  std::vector<double> scores(logits.size());
  if (score == RouterScore::sigmoid) {
    std::ranges::transform(logits, scores.begin(), [](double x) { return 1 / (1 + std::exp(-x)); });
    return scores;
  }
  const double largest = std::ranges::max(logits);
  std::ranges::transform(logits, scores.begin(), [&](double x) { return std::exp(x - largest); });
  const double sum = std::accumulate(scores.begin(), scores.end(), 0.0);
  for (double& each : scores) each /= sum;
  return scores;
}

// The experts of the best groups, in rising order.
Indices eligible_experts(const problem::Route& problem, const std::vector<float>& ranks) {
  const uint32_t size = problem.experts / problem.groups;
  Indices experts = up_to(problem.experts);
  std::vector<float> group_ranks(problem.groups);
  for (uint32_t group = 0; group < problem.groups; ++group) {
    const auto members = std::span(experts).subspan(group * size, size);
    sort_by_rank(members, ranks);
    group_ranks[group] = ranks[members[0]] + (problem.bias && size > 1 ? ranks[members[1]] : 0);
  }
  Indices groups = up_to(problem.groups);
  sort_by_rank(groups, group_ranks);
  groups.resize(problem.top_groups);
  experts = up_to(problem.experts);
  std::erase_if(experts, [&](uint32_t expert) { return std::ranges::count(groups, expert / size) == 0; });
  return experts;
}

void route_token(const problem::Route& problem, uint32_t token) {
  std::vector<float> ranks(problem.experts);
  for (uint32_t expert = 0; expert < problem.experts; ++expert)
    ranks[expert] = read_float({problem.logits.row(token), problem.dtype}, expert);
  const std::vector<double> scores = scores_of(problem.score, ranks);
  for (uint32_t expert = 0; problem.bias && expert < problem.experts; ++expert)
    ranks[expert] = static_cast<float>(scores[expert]) + read_float(problem.bias, expert);

  Indices chosen = eligible_experts(problem, ranks);
  sort_by_rank(chosen, ranks);
  chosen.resize(problem.k);
  double sum = problem::kWeightSumFloor;
  for (const uint32_t expert : chosen) sum += scores[expert];
  for (uint32_t slot = 0; slot < problem.k; ++slot) {
    const double weight = scores[chosen[slot]] / (problem.renormalize ? sum : 1) * problem.scale;
    write(problem.ids.at(token, slot * sizeof(int32_t)), chosen[slot]);
    write(problem.weights.at(token, slot * sizeof(float)), static_cast<float>(weight));
  }
}

// `routing.experts` for a slot that is skipped.
uint32_t expert_of(const problem::Routing& routing, uint32_t slot) {
  const std::byte* address = routing.ids + uint64_t{slot} * routing.id_bytes;
  int64_t id = routing.id_bytes == 8 ? read<int64_t>(address) : read<int32_t>(address);
  if (id < 0 || id >= routing.id_limit) return routing.experts;
  if (routing.expert_map != nullptr) id = routing.expert_map[id];
  return id < 0 || id >= routing.experts ? routing.experts : id;
}

bool is_skipped(const problem::SlotRows& slots, uint32_t slot) {
  return slots.rows[slot] < 0 || std::cmp_greater_equal(slots.rows[slot], slots.limit);
}

}  // namespace

void run(const Context& context, const problem::Route& problem) {
  for_each_row(context, problem.tokens, int64_t{problem.experts} * 32,
               [&](uint32_t token) { route_token(problem, token); });
}

void run(const Context& /*context*/, const problem::Sort& problem) {
  const uint32_t experts = problem.routing.experts;
  std::fill_n(problem.counts, experts, 0);
  for (uint32_t slot = 0; slot < problem.slots; ++slot) {
    if (const uint32_t expert = expert_of(problem.routing, slot); expert < experts) ++problem.counts[expert];
  }
  std::vector<int32_t> next(experts + 1);
  std::partial_sum(problem.counts, problem.counts + experts, next.begin() + 1);
  std::copy_n(next.begin(), experts, problem.starts);
  if (problem.live_rows != nullptr) *problem.live_rows = next.back();
  for (uint32_t slot = 0; slot < problem.slots; ++slot) {
    const uint32_t expert = expert_of(problem.routing, slot);
    const int32_t row = next[expert]++;
    problem.sources[row] = static_cast<int32_t>(slot / problem.k);
    problem.slot_rows[slot] = expert < experts ? row : -1;
  }
}

void run(const Context& /*context*/, const problem::Spread& problem) {
  const problem::SlotRows& slots = problem.slots;
  for (uint32_t slot = 0; slot < slots.tokens * slots.k; ++slot) {
    if (is_skipped(slots, slot)) continue;
    const int32_t row = slots.rows[slot];
    const uint32_t token = slot / slots.k;
    if (problem.halves > 0)
      std::memcpy(problem.rows.row(row), problem.tokens.row(token), size_t{problem.halves} * 2);
    const size_t width = problem.scales_per_row;
    const size_t source = problem.scales_by_expert ? expert_of(slots.routing, slot) : token;
    std::copy_n(problem.scales + source * width, width, problem.row_scales + row * width);
  }
}

void run(const Context& context, const problem::Combine& problem) {
  const problem::SlotRows& slots = problem.slots;
  for_each_row(context, slots.tokens, int64_t{problem.columns} * slots.k, [&](uint32_t token) {
    for (uint32_t column = 0; column < problem.columns; ++column) {
      float sum = 0;
      for (uint32_t j = 0; j < slots.k; ++j) {
        const uint32_t slot = token * slots.k + j;
        if (is_skipped(slots, slot)) continue;
        sum += read_float({problem.weights.row(token), problem.weights_dtype}, j) *
               read_float({problem.rows.row(slots.rows[slot]), problem.rows_dtype}, column);
      }
      write_bits({problem.out.row(token), problem.out_dtype}, column,
                 formats::from_float(problem.out_dtype, sum));
    }
  });
}

}  // namespace narrowcast::cpu_ref
