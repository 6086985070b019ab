#include "gpu/backend.hpp"

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "gpu/launch.hpp"
#include "gpu/runtime.hpp"
#include "narrowcast/plan/experts.hpp"
#include "narrowcast/plan/plan.hpp"

namespace narrowcast {
namespace {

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

template <class Problem>
Status run_one(const Context& context, const Problem& problem) {
  const DeviceFacts* facts = nullptr;
  NC_RETURN_IF_ERROR(Devices::get().find(context.device.index, facts));
  const auto launch = plan::make(problem, *facts, gpu::choices_of(context));
  return gpu::launch_all(context, *facts, launch, gpu::kernel(launch.instance));
}

template <class Problem>
Status run_for_experts(const Context& context, const Problem& problem) {
  const DeviceFacts* facts = nullptr;
  NC_RETURN_IF_ERROR(Devices::get().find(context.device.index, facts));
  const auto launch = plan::make(problem, *facts);
  return gpu::launch_all(context, *facts, launch, gpu::expert_kernel(launch.instance));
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

Status find_facts(int device, const DeviceFacts*& facts) { return Devices::get().find(device, facts); }

const plan::Choices& choices_of(const Context& context) {
  static constexpr plan::Choices kDefault;
  return context.choices != nullptr ? *context.choices : kDefault;
}

LaunchRequest request_for(const Context& context, const DeviceFacts& facts) {
  return {.device = context.device.index,
          .stream = context.stream,
          .dependent = facts.dependent_launch && !choices_of(context).plain_launch};
}

Status run(const Context& context, const problem::Quantize& problem) {
  const DeviceFacts* facts = nullptr;
  NC_RETURN_IF_ERROR(Devices::get().find(context.device.index, facts));
  const plan::QuantizePlan plan = plan::make(problem, context.workspace.data(), *facts, choices_of(context));
  for (const auto& step : plan.steps())
    NC_RETURN_IF_ERROR(launch_all(context, *facts, step, kernel(step.instance)));
  return {};
}

Status run(const Context& context, const problem::Dequantize& problem) { return run_one(context, problem); }
Status run(const Context& context, const problem::CopyScales& problem) { return run_one(context, problem); }
Status run(const Context& context, const problem::FnuzCodes& problem) { return run_one(context, problem); }

Status run(const Context& context, const problem::Prepack& problem) {
  const DeviceFacts* facts = nullptr;
  NC_RETURN_IF_ERROR(Devices::get().find(context.device.index, facts));
  return launch_all(context, *facts, plan::make(problem), prepack_kernel());
}

Status run(const Context& context, const problem::Expand& problem) {
  const DeviceFacts* facts = nullptr;
  NC_RETURN_IF_ERROR(Devices::get().find(context.device.index, facts));
  const auto launch = plan::make(problem);
  return launch_all(context, *facts, launch, expand_kernel(launch.instance));
}

Status run(const Context& context, const problem::Route& problem) {
  return run_for_experts(context, problem);
}
Status run(const Context& context, const problem::Sort& problem) { return run_for_experts(context, problem); }
Status run(const Context& context, const problem::Spread& problem) {
  return run_for_experts(context, problem);
}
Status run(const Context& context, const problem::Combine& problem) {
  return run_for_experts(context, problem);
}

}  // namespace gpu
}  // namespace narrowcast
