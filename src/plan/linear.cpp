#include "narrowcast/plan/linear.hpp"

#include <algorithm>
#include <string>

#include "narrowcast/plan/linear_instances.hpp"
#include "plan/hopper.hpp"
#include "plan/linear_cost.hpp"

namespace narrowcast::plan {
namespace {

using formats::LinearProblem;
using formats::Operand;
using kernels::Staged;
using Kernel = LinearPlan::Kernel;

Staged staged_as(const LinearProblem& problem, const DeviceFacts& facts) {
  const Format format = problem.a.format;
  if (!problem.a.quantized() || format != problem.w[0].format) return Staged::halves;
  if (format == Format::int8) return Staged::int8;
  return facts.multiplies(format) ? Staged::fp8 : Staged::halves;
}

std::string type_of(const Operand& operand) {
  if (!operand.quantized()) return std::string(name(operand.values));
  const auto size = [](int shift) { return shift == 31 ? std::string("all") : std::to_string(1 << shift); };
  return std::string(name(operand.format)) + "/" + size(operand.row_shift) + "x" +
         size(operand.column_shift) + (operand.shift ? "/shifted" : "") +
         (operand.prepacked() ? "/prepacked" : "");
}

}  // namespace

std::vector<Candidate> candidates(const LinearProblem& problem, const DeviceFacts& facts) {
  std::vector<Candidate> all;
  all.reserve(64);
  if (facts.hopper) add_hopper_candidates(problem, all);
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

Launch<kernels::PrepackArgs> make_prepack(const formats::PrepackProblem& problem) {
  const uint64_t blocks =
      (problem.words + problem.scales + kernels::kPortableThreads - 1) / kernels::kPortableThreads;
  return {0, kernels::kPortableThreads, {{.blocks = blocks}, problem}};
}

}  // namespace narrowcast::plan
