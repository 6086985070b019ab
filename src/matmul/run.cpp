#include "matmul/run.hpp"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <ranges>
#include <set>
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

auto with_room_in(const Context& context) {
  return std::views::filter(
      [&](const Candidate& each) { return each.workspace <= context.workspace.size(); });
}

void print_warning(const std::string& message) { std::fprintf(stderr, "%s\n", message.c_str()); }

std::atomic<WarningHandler> warning_handler{print_warning};

void warn_once_if_slow(const problem::Linear& problem, const DeviceFacts& facts) {
  static std::mutex mutex;
  static std::set<std::string> given;
  FamilySet usable;
  const std::string why = families_in_use(facts, usable).ok() ? why_general(problem, facts, usable) : "";
  if (why.empty() || !(std::scoped_lock(mutex), given.insert(why).second)) return;
  if (const WarningHandler handler = warning_handler.load()) {
    handler("narrowcast multiplies " + std::to_string(problem.m) + " tokens by a [" +
            std::to_string(problem.n) + ", " + std::to_string(problem.k) +
            "] weight on its general kernel, which is many times slower, because " + why);
  }
}

}  // namespace

void set_warning_handler(WarningHandler handler) { warning_handler = handler; }

bool uses_library(const DeviceFacts& facts) {
  FamilySet usable;
  return families_in_use(facts, usable).ok() && usable[kLibraryBit];
}

Status families_in_use(const DeviceFacts& facts, FamilySet& usable) {
  static const Environment environment;
  usable = usable_families(facts, environment.disabled);
  return environment.status;
}

size_t split_workspace_size(Device device, uint64_t rows, int64_t n) {
  const DeviceFacts* facts = nullptr;
  FamilySet usable;
  if (!gpu::find_facts(device.index, facts).ok() || !families_in_use(*facts, usable).ok()) return 0;
  const int splits = best_of(usable).most_splits;
  if (splits == 1 || rows > kMaxWorkspace || split_bytes(rows, n, 2) > kMaxWorkspace) return 0;
  return std::min<uint64_t>(split_bytes(2 * rows, n, splits), kMaxWorkspace);
}

bool is_tuned(Device device, const problem::Linear& problem) {
  const DeviceFacts* facts = nullptr;
  std::span<const Candidate> all;
  return find_candidates({.device = device}, problem, facts, all).ok() && !all.empty() &&
         all.front().family != families().back();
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
  auto fitting = all | with_room_in(context);
  auto chosen = wanted ? std::ranges::find(fitting, *wanted, &Candidate::plan) : fitting.begin();
  if (chosen == fitting.end()) {
    if (forced) {
      return {StatusCode::invalid_argument,
              "the plan " + name(*forced) + " cannot run this product; survey_linear lists those that can"};
    }
    chosen = fitting.begin();
  }
  if (!forced && fitting.front().family == families().back()) warn_once_if_slow(problem, *facts);
  if (requantized != nullptr) *requantized = chosen->requantizes;
  return chosen->family->launch(context, *facts, problem, *chosen);
}

Status survey(const Context& context, const problem::Linear& problem, LinearSurvey& survey) {
  const DeviceFacts* facts = nullptr;
  std::span<const Candidate> all;
  NC_RETURN_IF_ERROR(find_candidates(context, problem, facts, all));
  survey.key = tuning_key(problem, *facts);
  for (const Candidate& candidate : all | with_room_in(context)) survey.plans.push_back(candidate.plan);
  return {};
}

}  // namespace narrowcast::matmul
