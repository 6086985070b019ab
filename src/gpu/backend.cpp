#include "gpu/backend.hpp"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "gpu/runtime.hpp"
#include "narrowcast/plan/linear.hpp"
#include "narrowcast/plan/plan.hpp"

namespace narrowcast {
namespace {

using gpu::LaunchRequest;

// Asks about each device on its first use, since asking creates a context on it.
class Devices {
 public:
  static Devices& get() {
    static Devices devices;
    return devices;
  }

  int count() const { return static_cast<int>(entries_.size()); }

  Status find(int index, const DeviceFacts*& facts) {
    if (entries_.empty()) return {StatusCode::unavailable, why_none_};
    if (index < 0 || index >= count()) {
      return {StatusCode::unavailable, "there is no GPU " + std::to_string(index) +
                                           "; use an index from 0 to " + std::to_string(count() - 1)};
    }
    Entry& entry = entries_[index];
    if (!entry.known.load(std::memory_order_acquire)) {
      // A failure is not kept: it may have been a passing lack of memory.
      const std::scoped_lock lock(mutex_);
      if (!entry.known.load(std::memory_order_relaxed))
        NC_RETURN_IF_ERROR(gpu::query_facts(index, entry.facts));
      entry.known.store(true, std::memory_order_release);
    }
    facts = &entry.facts;
    return {};
  }

 private:
  struct Entry {
    std::atomic<bool> known{false};
    DeviceFacts facts;
  };

  Devices() : entries_(gpu::device_count(why_none_)) {}

  std::string why_none_;
  std::vector<Entry> entries_;
  std::mutex mutex_;
};

const plan::Choices& choices_of(const Context& context) {
  static constexpr plan::Choices kDefault;
  return context.choices != nullptr ? *context.choices : kDefault;
}

LaunchRequest request_for(const Context& context, const DeviceFacts& facts) {
  return {.device = context.device.index,
          .stream = context.stream,
          .dependent = facts.dependent_launch && !choices_of(context).plain_launch};
}

template <class Args>
Status launch_all(const Context& context, const DeviceFacts& facts, plan::Launch<Args> launch,
                  const void* (*handle_of)(size_t) = gpu::kernel) {
  LaunchRequest request = request_for(context, facts);
  request.kernel = handle_of(launch.instance);
  request.args = &launch.args;
  request.threads = launch.threads;
  const plan::Choices& choices = choices_of(context);
  const uint64_t limit = plan::blocks_per_launch(launch.threads, choices);
  for (kernels::Grid& grid = launch.args.grid; grid.first_block < grid.blocks; grid.first_block += limit) {
    if (choices.launched != nullptr) choices.launched->push_back(launch.instance);
    request.blocks = static_cast<uint32_t>(std::min(limit, grid.blocks - grid.first_block));
    NC_RETURN_IF_ERROR(gpu::launch(request));
  }
  return {};
}

template <class Problem>
Status run_one(const Context& context, const Problem& problem) {
  const DeviceFacts* facts = nullptr;
  NC_RETURN_IF_ERROR(Devices::get().find(context.device.index, facts));
  return launch_all(context, *facts, plan::make(problem, *facts, choices_of(context)));
}

}  // namespace

BuildInfo build_info() { return gpu::kBuild; }
int gpu_count() { return Devices::get().count(); }

Status gpu_facts(int index, DeviceFacts& facts) {
  const DeviceFacts* known = nullptr;
  NC_RETURN_IF_ERROR(Devices::get().find(index, known));
  facts = *known;
  return {};
}

namespace gpu {

Status run(const Context& context, const formats::QuantizeProblem& problem) {
  const DeviceFacts* facts = nullptr;
  NC_RETURN_IF_ERROR(Devices::get().find(context.device.index, facts));
  const plan::QuantizePlan plan = plan::make(problem, context.workspace.data(), *facts, choices_of(context));
  for (const auto& step : plan.steps()) NC_RETURN_IF_ERROR(launch_all(context, *facts, step));
  return {};
}

Status run(const Context& context, const formats::DequantizeProblem& problem) {
  return run_one(context, problem);
}
Status run(const Context& context, const formats::CopyScalesProblem& problem) {
  return run_one(context, problem);
}
Status run(const Context& context, const formats::FnuzCodesProblem& problem) {
  return run_one(context, problem);
}

Status run(const Context& context, const formats::LinearProblem& problem,
           const std::optional<LinearPlan>& forced) {
  const DeviceFacts* facts = nullptr;
  NC_RETURN_IF_ERROR(Devices::get().find(context.device.index, facts));
  if (problem.empty()) return {};
  std::vector<plan::Candidate> all = plan::candidates(problem, *facts);
  std::optional<LinearPlan> wanted = forced;
  if (!wanted && context.tuning != nullptr && !context.tuning->empty())
    wanted = context.tuning->find(plan::tuning_key(problem, *facts), problem.m);
  auto chosen = std::ranges::find(all, wanted, &plan::Candidate::plan);
  if (chosen == all.end()) {
    if (forced) {
      return {StatusCode::invalid_argument,
              "the plan " + name(*forced) + " cannot run this product; survey_linear lists those that can"};
    }
    chosen = std::ranges::min_element(all, {}, &plan::Candidate::microseconds);
  }
  if (chosen->plan.kernel == LinearPlan::Kernel::portable)
    return launch_all(context, *facts, plan::make_portable(problem, *chosen), portable_kernel);
  const plan::Choices& choices = choices_of(context);
  if (choices.launched != nullptr) choices.launched->push_back(chosen->instance);
  plan::HopperLaunch hopper = plan::make_hopper(problem, *chosen, context.workspace.data(), *facts, choices);
  return launch_hopper(request_for(context, *facts), hopper);
}

Status run(const Context& context, const formats::PrepackProblem& problem) {
  const DeviceFacts* facts = nullptr;
  NC_RETURN_IF_ERROR(Devices::get().find(context.device.index, facts));
  return launch_all(context, *facts, plan::make_prepack(problem), [](size_t) { return prepack_kernel(); });
}

Status survey(const Context& context, const formats::LinearProblem& problem, LinearSurvey& survey) {
  const DeviceFacts* facts = nullptr;
  NC_RETURN_IF_ERROR(Devices::get().find(context.device.index, facts));
  survey.key = plan::tuning_key(problem, *facts);
  if (problem.empty()) return {};
  std::vector<plan::Candidate> all = plan::candidates(problem, *facts);
  // `run` takes the first of the quickest too.
  std::ranges::iter_swap(all.begin(), std::ranges::min_element(all, {}, &plan::Candidate::microseconds));
  std::ranges::sort(all.begin() + 1, all.end(), {}, &plan::Candidate::microseconds);
  for (const plan::Candidate& candidate : all) survey.plans.push_back(candidate.plan);
  return {};
}

}  // namespace gpu
}  // namespace narrowcast
