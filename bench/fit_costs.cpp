// Fits each family's cost model to an H100's times, and prints its constants for src/matmul/FAMILY/cost.cpp:
//
//   narrowcast-bench --ops=products,experts --plans=all | narrowcast-fit-costs
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "bench/command_line.hpp"
#include "matmul/mma/cost.hpp"
#include "matmul/sm90/cost.hpp"
#include "matmul/sm90/family.hpp"

namespace narrowcast::bench {
namespace {

struct Timed {
  matmul::Candidate candidate;
  double microseconds;
};

// One product on one shape.
struct Sample {
  problem::Linear problem;
  std::vector<Timed> plans;
};

using Samples = std::map<std::string, Sample>;

#define NC_FIELD(name) std::pair(#name, &Costs::name)
struct Sm90 {
  using Costs = matmul::sm90::Costs;
  static constexpr const matmul::Family& kFamily = matmul::sm90::kFamily;
  static constexpr auto kCostsFor = matmul::sm90::costs_for;
  static constexpr std::array kFields{NC_FIELD(step_by_area),
                                      NC_FIELD(step_by_channels),
                                      NC_FIELD(step_by_tokens),
                                      NC_FIELD(step_by_zero_rows),
                                      NC_FIELD(step_latency),
                                      NC_FIELD(start),
                                      NC_FIELD(persistent_start),
                                      NC_FIELD(persistent_epilogue_by_area),
                                      NC_FIELD(split_k_epilogue_by_area),
                                      NC_FIELD(reduction),
                                      NC_FIELD(crowding),
                                      NC_FIELD(unsplit),
                                      NC_FIELD(oversize),
                                      NC_FIELD(l2_bytes_per_microsecond),
                                      NC_FIELD(idle_by_repeats)};
};

struct Mma {
  using Costs = matmul::mma::Costs;
  static constexpr const matmul::Family& kFamily = matmul::mma::kFamily;
  static constexpr auto kCostsFor = matmul::mma::costs_for;
  static constexpr std::array kFields{NC_FIELD(start),
                                      NC_FIELD(round),
                                      NC_FIELD(epilogue_by_area),
                                      NC_FIELD(step),
                                      NC_FIELD(step_by_products),
                                      NC_FIELD(step_by_weights),
                                      NC_FIELD(step_by_kilobytes),
                                      NC_FIELD(unhidden_waves),
                                      NC_FIELD(bytes_per_microsecond),
                                      NC_FIELD(reduction),
                                      NC_FIELD(reduction_by_megabytes)};
};
#undef NC_FIELD

// From the parts of a name such as linear_fp8_token/MxNxK/PLAN or experts_mxfp4/TxExKxHxI/up/PLAN.
std::optional<problem::Linear> product_named(const std::vector<std::string>& parts) {
  const bool dense = parts.size() == 3;
  if (!dense && parts.size() != 4) return std::nullopt;
  const std::vector<Product> products = dense ? all_products() : all_expert_layers();
  const auto product = std::ranges::find(products, parts[0], &Product::name);
  if (product == products.end()) return std::nullopt;
  const std::vector<std::string> sizes = split(parts[1], 'x');
  const auto size = [&](int index) { return std::stol(sizes.at(index)); };
  if (dense) return product->made_up({size(0), size(1), size(2)}, true).problem();
  const bool up = parts[2] == "up";
  support::MadeUpProduct grouped =
      product->made_up({size(0) * size(2), size(up ? 4 : 3), size(up ? 3 : 4)}, true);
  grouped.batches = size(1);
  grouped.gated = up;
  grouped.grouped = true;
  return grouped.problem();
}

// Groups the benchmark's rows by the set of constants that serves them.
template <class Model>
auto read(const std::vector<std::string>& table) {
  std::map<const typename Model::Costs*, Samples> sets;
  for (const std::string& line : table) {
    std::string name;
    double microseconds = 0;
    if (!(std::istringstream(line) >> name >> microseconds)) continue;
    const std::vector<std::string> parts = split(name, '/');
    const std::optional<problem::Linear> named = product_named(parts);
    if (!named) continue;
    const problem::Linear& problem = *named;
    std::vector<matmul::Candidate> all;
    Model::kFamily.add_candidates(problem, support::kH100, all);
    const auto candidate = std::ranges::find(all, parse_plan(parts.back()), &matmul::Candidate::plan);
    if (candidate == all.end()) continue;
    Sample& sample = sets[&Model::kCostsFor(problem)][name.substr(0, name.rfind('/'))];
    sample.problem = problem;
    sample.plans.push_back({*candidate, microseconds});
  }
  return sets;
}

// Both are means of logarithms.
struct Score {
  double regret = 0;         // the chosen plan's time over the best one's
  double squared_error = 0;  // of the estimates. The regret alone is flat almost everywhere

  double total() const { return regret + squared_error; }
};

template <class Costs>
Score score(const Samples& samples, const Costs& costs) {
  Score result;
  for (const auto& [name, sample] : samples) {
    const auto estimate = [&](const Timed& plan) {
      return microseconds(sample.problem, plan.candidate, support::kH100, costs);
    };
    const double best = std::ranges::min(sample.plans, {}, &Timed::microseconds).microseconds;
    const auto count = static_cast<double>(samples.size());
    result.regret += std::log(std::ranges::min(sample.plans, {}, estimate).microseconds / best) / count;
    for (const Timed& plan : sample.plans) {
      // A plan that is far from the best matters little.
      const double error = std::log(estimate(plan) / plan.microseconds) * best / plan.microseconds;
      result.squared_error += error * error / count / static_cast<double>(sample.plans.size());
    }
  }
  return result;
}

// A compass search from the present constants, which needs no gradient.
template <class Model, class Costs>
Costs fit(const Samples& samples, Costs costs) {
  double lowest = score(samples, costs).total();
  for (int halvings = 1; halvings <= 7;) {
    const double before = lowest;
    for (const auto& [name, field] : Model::kFields) {
      for (const double sign : {-1.0, 1.0}) {
        Costs tried = costs;
        tried.*field = std::max(0.0, costs.*field + std::ldexp(sign * (costs.*field + 0.05), -halvings));
        const double total = score(samples, tried).total();
        if (total >= lowest) continue;
        lowest = total;
        costs = tried;
      }
    }
    if (lowest > before * 0.999) ++halvings;
  }
  return costs;
}

// Returns how many sets of constants the table has times for.
template <class Model>
size_t print_fits(const std::vector<std::string>& table) {
  static_assert(sizeof(typename Model::Costs) == Model::kFields.size() * sizeof(double),
                "a cost is missing from kFields");
  const auto sets = read<Model>(table);
  for (const auto& [present, samples] : sets) {
    const auto costs = fit<Model>(samples, *present);
    std::printf(
        "// %s: %zu products, such as %s. The chosen plans lose %.1f%% to the best, and lost %.1f%%.\n{",
        std::string(Model::kFamily.name).c_str(), samples.size(), samples.begin()->first.c_str(),
        100 * std::expm1(score(samples, costs).regret), 100 * std::expm1(score(samples, *present).regret));
    for (const auto& [name, field] : Model::kFields) std::printf(".%s = %.3g, ", name, costs.*field);
    std::puts("}");
  }
  return sets.size();
}

int run() {
  std::vector<std::string> table;
  for (std::string line; std::getline(std::cin, line);) table.push_back(line);
  const size_t of_sm90 = print_fits<Sm90>(table);
  if (of_sm90 + print_fits<Mma>(table) == 0)
    throw std::invalid_argument(
        "the input has no times of sm90 or mma plans; pipe in narrowcast-bench's table");
  return 0;
}

}  // namespace
}  // namespace narrowcast::bench

int main() {
  try {
    return narrowcast::bench::run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "narrowcast-fit-costs: %s\n", error.what());
    return 1;
  }
}
