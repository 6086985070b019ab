#include "matmul/run.hpp"

#include <algorithm>
#include <cstdlib>
#include <span>

#include "gpu/launch.hpp"

namespace narrowcast::matmul {
namespace {

struct Environment {
  FamilySet disabled;
  Status status;

  Environment() {
    if (const char* text = std::getenv("NARROWCAST_DISABLE")) status = parse_disabled(text, disabled);
  }
};

// An empty product has no candidates.
Status find_candidates(const Context& context, const problem::Linear& problem, const DeviceFacts*& facts,
                       std::span<const Candidate>& all) {
  thread_local RecentCandidates recent;
  FamilySet usable;
  NC_RETURN_IF_ERROR(gpu::find_facts(context.device.index, facts));
  NC_RETURN_IF_ERROR(families_in_use(*facts, usable));
  if (!problem.empty()) all = recent.of(problem, *facts, usable);
  return {};
}

}  // namespace

Status families_in_use(const DeviceFacts& facts, FamilySet& usable) {
  static const Environment environment;
  usable = usable_families(facts, environment.disabled);
  return environment.status;
}

Status run(const Context& context, const problem::Linear& problem, const std::optional<LinearPlan>& forced,
           bool* requantized) {
  const DeviceFacts* facts = nullptr;
  std::span<const Candidate> all;
  NC_RETURN_IF_ERROR(find_candidates(context, problem, facts, all));
  if (all.empty()) return {};
  std::optional<LinearPlan> wanted = forced;
  if (!wanted && context.tuning != nullptr && !context.tuning->empty())
    wanted = context.tuning->find(tuning_key(problem, *facts),
                                  problem.grouped ? problem.segments.expected_rows : problem.m);
  auto chosen = std::ranges::find(all, wanted, &Candidate::plan);
  if (chosen == all.end()) {
    if (forced) {
      return {StatusCode::invalid_argument,
              "the plan " + name(*forced) + " cannot run this product; survey_linear lists those that can"};
    }
    chosen = std::ranges::min_element(all, {}, &Candidate::microseconds);
  }
  if (requantized != nullptr) *requantized = chosen->requantizes;
  return chosen->family->launch(context, *facts, problem, *chosen);
}

Status survey(const Context& context, const problem::Linear& problem, LinearSurvey& survey) {
  const DeviceFacts* facts = nullptr;
  std::span<const Candidate> found;
  NC_RETURN_IF_ERROR(find_candidates(context, problem, facts, found));
  std::vector<Candidate> all(found.begin(), found.end());
  survey.key = tuning_key(problem, *facts);
  if (all.empty()) return {};
  // `run` takes the first of the quickest too.
  std::ranges::iter_swap(all.begin(), std::ranges::min_element(all, {}, &Candidate::microseconds));
  std::ranges::sort(all.begin() + 1, all.end(), {}, &Candidate::microseconds);
  for (const Candidate& candidate : all) survey.plans.push_back(candidate.plan);
  return {};
}

}  // namespace narrowcast::matmul
