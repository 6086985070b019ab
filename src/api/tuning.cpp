#include "narrowcast/tuning.hpp"

#include <array>
#include <charconv>

namespace narrowcast {
namespace {

constexpr std::array<std::string_view, 4> kKernelNames{"portable", "wide", "narrow", "mma"};

// Takes `separator` and a number off the front of `text`.
bool take_number(std::string_view& text, char separator, int& number) {
  if (!text.starts_with(separator)) return false;
  const auto [end, error] = std::from_chars(text.data() + 1, text.data() + text.size(), number);
  text.remove_prefix(end - text.data());
  return error == std::errc() && number > 0;
}

}  // namespace

std::string name(const LinearPlan& plan) {
  const auto kernel = static_cast<size_t>(plan.kernel);
  return std::string(kernel < kKernelNames.size() ? kKernelNames[kernel] : "") + ":" +
         std::to_string(plan.tokens) + "x" + std::to_string(plan.channels) + ":" +
         std::to_string(plan.cluster);
}

std::optional<LinearPlan> parse_plan(std::string_view text) {
  for (size_t kernel = 0; kernel < kKernelNames.size(); ++kernel) {
    if (!text.starts_with(kKernelNames[kernel])) continue;
    text.remove_prefix(kKernelNames[kernel].size());
    LinearPlan plan{static_cast<LinearPlan::Kernel>(kernel)};
    const bool whole = take_number(text, ':', plan.tokens) && take_number(text, 'x', plan.channels) &&
                       take_number(text, ':', plan.cluster) && text.empty();
    return whole ? std::optional(plan) : std::nullopt;
  }
  return std::nullopt;
}

void TuningTable::set(const TuningKey& key, int64_t first_m, int64_t last_m, const LinearPlan& plan) {
  ranges_[key][last_m] = {first_m, plan};
}

std::optional<LinearPlan> TuningTable::find(const TuningKey& key, int64_t m) const {
  const auto ranges = ranges_.find(key);
  if (ranges == ranges_.end()) return std::nullopt;
  for (auto range = ranges->second.lower_bound(m); range != ranges->second.end(); ++range) {
    if (range->second.first_m <= m) return range->second.plan;
  }
  return std::nullopt;
}

}  // namespace narrowcast
