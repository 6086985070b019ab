// A product's tiles, for the cost models. A grouped product's rows are taken to choose their experts at
// random.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "narrowcast/problem/linear.hpp"
#include "narrowcast/tuning.hpp"

namespace narrowcast::matmul {

// In a skewed routing, a tenth of the experts get 40% of the rows. The benchmark gives them half, but
// this model lets a token choose an expert twice, and would then expect tiles that cannot occur.
enum class Routing : uint8_t { uniform, skewed };

struct ExpectedTiles {
  double matrices = 0;  // of the weight, that are read
  double count = 0;
  double down = 0;  // the tiles that read each weight, on average
  double rows = 0;  // in a tile, likewise

  ExpectedTiles(const problem::Linear& problem, const LinearPlan& plan, Routing routing = Routing::uniform) {
    const double experts = problem.batches;
    const double total = problem.grouped ? std::max(problem.segments.expected_rows, 1U) : experts * problem.m;
    if (!problem.grouped) {
      matrices = experts;
      count = experts * std::ceil(static_cast<double>(problem.m) / plan.tokens);
    } else if (problem.segments.slots.ids != nullptr) {
      matrices = count = total;  // one token's experts are distinct
    } else if (routing == Routing::skewed && experts > 1) {
      const double busy = std::max(std::floor(experts / 10), 1.0);
      add(busy, 0.4 * total, plan);
      add(experts - busy, 0.6 * total, plan);
    } else {
      add(experts, total, plan);
    }
    down = count / matrices;
    rows = total / count;
    count *= std::ceil(static_cast<double>(problem.n) * problem.projections() / plan.channels);
  }

 private:
  void add(double experts, double total, const LinearPlan& plan) {
    const double chosen = std::min(experts * (1 - std::pow(1 - 1 / experts, total)), total);
    const double each = total / chosen;
    matrices += chosen;
    // Counts spread by their square root, so some segments take a tile more than others.
    for (const double spread : {-1.15, -0.32, 0.32, 1.15})
      count += chosen / 4 * std::ceil(std::max(each + spread * std::sqrt(each), 1.0) / plan.tokens);
  }
};

// Real routers favour some experts, so a grouped product's plan must suit both kinds of routing.
template <class Time>
double over_routings(const problem::Linear& problem, Time time) {
  return problem.grouped ? (time(Routing::uniform) + time(Routing::skewed)) / 2 : time(Routing::uniform);
}

}  // namespace narrowcast::matmul
