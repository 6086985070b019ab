// Fits a family's cost model to the H100's times in narrowcast-bench's table. A `Model` names the family's
// `Costs`, `kFamily` and `kCostsFor`, and lists the costs in `kFields`.
#pragma once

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
#include "matmul/family.hpp"

#define NC_FIELD(name) std::pair(#name, &Costs::name)

namespace narrowcast::bench {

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

// From the parts of a name such as linear_fp8_token/MxNxK/PLAN or experts_mxfp4/TxExKxHxI/up/PLAN.
inline std::optional<problem::Linear> product_named(const std::vector<std::string>& parts) {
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
auto read(std::istream& table) {
  std::map<const typename Model::Costs*, Samples> sets;
  for (std::string line; std::getline(table, line);) {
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

template <class Model>
void print_fits() {
  static_assert(sizeof(typename Model::Costs) == Model::kFields.size() * sizeof(double),
                "a cost is missing from kFields");
  const auto sets = read<Model>(std::cin);
  for (const auto& [present, samples] : sets) {
    const auto costs = fit<Model>(samples, *present);
    std::printf("// %zu products, such as %s. The chosen plans lose %.1f%% to the best, and lost %.1f%%.\n{",
                samples.size(), samples.begin()->first.c_str(),
                100 * std::expm1(score(samples, costs).regret),
                100 * std::expm1(score(samples, *present).regret));
    for (const auto& [name, field] : Model::kFields) std::printf(".%s = %.3g, ", name, costs.*field);
    std::puts("}");
  }
  if (sets.empty())
    throw std::invalid_argument("the input has no times of its plans; pipe in narrowcast-bench's table");
}

template <class Model>
int fit_costs() {
  try {
    print_fits<Model>();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "narrowcast-fit-" << Model::kFamily.name << ": " << error.what() << '\n';
    return 1;
  }
}

}  // namespace narrowcast::bench
