// A product's tiles, for the cost models. A grouped product's rows are taken to choose their experts at
// random.
#pragma once

#include <algorithm>
#include <cmath>

#include "narrowcast/problem/linear.hpp"
#include "narrowcast/tuning.hpp"

namespace narrowcast::matmul {

struct ExpectedTiles {
  double matrices;  // of the weight, that are read
  double rows;      // for each of those
  double down;      // tiles for each of those, in each direction
  double across;
  double count;

  ExpectedTiles(const problem::Linear& problem, const LinearPlan& plan)
      : matrices(problem.batches),
        rows(problem.m),
        down(std::ceil(rows / plan.tokens)),
        across(std::ceil(static_cast<double>(problem.n) * problem.projections() / plan.channels)) {
    if (problem.grouped) {
      const double total = std::max(problem.segments.expected_rows, 1U);
      // One token's experts are distinct.
      matrices =
          problem.segments.slots.ids != nullptr ? total : matrices * (1 - std::pow(1 - 1 / matrices, total));
      rows = total / matrices;
      // Counts spread by their square root, so some segments take a tile more than others.
      const auto tiles = [&](double spread) {
        return std::ceil(std::max(rows + spread * std::sqrt(rows), 1.0) / plan.tokens);
      };
      down = (tiles(-1.15) + tiles(-0.32) + tiles(0.32) + tiles(1.15)) / 4;
    }
    count = matrices * down * across;
  }
};

}  // namespace narrowcast::matmul
