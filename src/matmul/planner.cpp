#include "matmul/planner.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <string>
#include <tuple>
#include <type_traits>

namespace narrowcast::matmul {
namespace {

std::string type_of(const problem::Operand& operand) {
  if (!operand.quantized()) return std::string(name(operand.values));
  const auto size = [](int log2) {
    return log2 == problem::kWholeDimension ? std::string("all") : std::to_string(1 << log2);
  };
  return std::string(name(operand.format)) + "/" + size(operand.log2_block_rows) + "x" +
         size(operand.log2_block_columns) + (operand.offset ? "/shifted" : "") +
         (operand.prepacked() ? "/prepacked" : "");
}

// From either size on, the general kernel costs more than a launch does.
constexpr double kSlowWeights = 1 << 21;
constexpr double kSlowProducts = 1 << 28;

// A family may ask of an address only whether it is null, and how it is aligned up to this many bytes.
constexpr uintptr_t kAlignment = 128;

template <class... T>
void keep_alignment(T*&... addresses) {
  const auto keep = [](auto*& address) {
    const uintptr_t low = reinterpret_cast<uintptr_t>(address) % kAlignment;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is only compared
    if (address) address = reinterpret_cast<std::remove_reference_t<decltype(address)>>(kAlignment + low);
  };
  (keep(addresses), ...);
}

// An address that is not listed here costs time, and no wrong plan.
problem::Linear without_addresses(problem::Linear problem) {
  for (problem::Operand* each : std::array<problem::Operand*, 3>{&problem.a, problem.w, problem.w + 1})
    keep_alignment(each->data.data, each->scale.data, each->offset.data, each->global_scale.data,
                   each->row_exponents);
  problem::Segments& segments = problem.segments;
  keep_alignment(problem.out.data, problem.out_scale.array.data, problem.out_offset.array.data,
                 problem.w[0].bias.data, problem.w[1].bias.data, problem.requantized.codes.data,
                 problem.requantized.scales, segments.starts, segments.counts, segments.sources,
                 segments.slots.ids, segments.slots.expert_map);
  return problem;
}

}  // namespace

Status parse_disabled(std::string_view text, FamilySet& disabled) {
  const auto optional = families().first(families().size() - 1);
  disabled = {};
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find_first_of(", "));
    text.remove_prefix(std::min(word.size() + 1, text.size()));
    if (word == "library") disabled.set(kLibraryBit);
    if (word.empty() || word == "library") continue;
    const auto found = std::ranges::find(optional, word, &Family::name);
    if (found == optional.end()) {
      std::string message =
          "NARROWCAST_DISABLE holds '" + std::string(word) + "'; the families that can be switched off are:";
      for (const Family* family : optional) message.append(" ").append(family->name);
      return {StatusCode::invalid_argument, message + " library"};
    }
    disabled.set(found - optional.begin());
  }
  return {};
}

FamilySet usable_families(const DeviceFacts& facts, FamilySet disabled) {
  FamilySet usable;
  for (size_t index = 0; index < families().size(); ++index)
    usable[index] = families()[index]->runs_on(facts);
  usable &= ~disabled;
  usable[kLibraryBit] = !disabled[kLibraryBit] && !best_of(usable).beats_library;
  return usable;
}

const Family& best_of(FamilySet usable) { return *families()[std::countr_zero(usable.to_ulong())]; }

std::string why_general(const problem::Linear& problem, const DeviceFacts& facts, FamilySet usable) {
  const double weights = static_cast<double>(problem.n) * problem.k;
  if (weights < kSlowWeights && weights * problem.m < kSlowProducts) return {};
  // The last tuned family takes the most.
  const size_t index = families().size() - 2;
  const Family& family = *families()[index];
  if (!family.runs_on(facts))
    return facts.architecture +
           " has no matrix instructions that narrowcast knows; a 16-bit matmul is faster there";
  return usable[index] ? family.why_not(problem, facts) : "";
}

std::vector<Candidate> candidates(const problem::Linear& problem, const DeviceFacts& facts,
                                  FamilySet usable) {
  std::vector<Candidate> all;
  all.reserve(64);
  for (size_t index = 0; index < families().size(); ++index) {
    const Family& family = *families()[index];
    const size_t before = all.size();
    if (usable[index]) family.add_candidates(problem, facts, all);
    const std::span added = std::span(all).subspan(before);
    for (Candidate& each : added)
      each.microseconds = static_cast<float>(family.microseconds(problem, each, facts));
    std::ranges::sort(added, {}, [](const Candidate& each) {
      return std::tuple(each.microseconds, each.instance, each.plan.cluster);
    });
    // Each family adds in an order of its own.
    if (problem.batch_invariant && !all.empty()) break;
  }
  return all;
}

const std::vector<Candidate>& RecentCandidates::of(const problem::Linear& problem, const DeviceFacts& facts,
                                                   FamilySet usable) {
  const problem::Linear key = without_addresses(problem);
  for (const Entry& entry : entries_) {
    if (entry.problem == key && entry.facts == &facts && entry.usable == usable) return entry.all;
  }
  Entry& entry = entries_[oldest_++ % entries_.size()];
  entry = {key, &facts, usable, candidates(problem, facts, usable)};
  return entry.all;
}

bool wants_prepacked(const Scheme& scheme, bool has_offset, FamilySet usable) {
  for (size_t index = 0; index < families().size(); ++index) {
    if (usable[index] && families()[index]->weight_layout(scheme, has_offset) == WeightLayout::panels)
      return true;
  }
  return false;
}

// Tuning tables store these words.
TuningKey tuning_key(const problem::Linear& problem, const DeviceFacts& facts) {
  std::string types = type_of(problem.a) + " " + type_of(problem.w[0]) + " ";
  types += name(problem.out_dtype);
  if (problem.gated) types += " gated";
  if (problem.fast_accum) types += " fast_accum";
  if (problem.batch_invariant) types += " batch_invariant";
  if (problem.grouped || problem.batches > 1)
    types += (problem.grouped ? " experts=" : " batches=") + std::to_string(problem.batches);
  return {facts.name, types, problem.n, problem.k};
}

}  // namespace narrowcast::matmul
