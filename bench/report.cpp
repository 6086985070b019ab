#include "bench/report.hpp"

#include <cmath>
#include <cstdio>
#include <utility>

namespace narrowcast::bench {

bool TableReporter::ReportContext(const Context& /*context*/) { return true; }

void TableReporter::ReportRuns(const std::vector<Run>& runs) {
  for (const Run& run : runs) {
    if (run.run_type != Run::RT_Iteration || !run.counters.contains("us")) continue;
    const auto counter = [&run](const char* name) { return run.counters.at(name).value; };
    if (!run.counters.contains("ratio")) {
      if (!std::exchange(has_products_, true))
        std::printf("%-68s %10s %9s %9s\n", "product/shape/plan", "µs", "GB/s", "TFLOP/s");
      std::printf("%-68s %9.2f %9.1f %9.1f\n", run.run_name.function_name.c_str(), counter("us"),
                  counter("GB/s"), counter("TFLOP/s"));
      continue;
    }
    if (ratios_.empty())
      std::printf("%-44s %10s %9s %10s %8s\n", "operation/shape", "µs", "GB/s", "floor µs", "ratio");
    std::printf("%-44s %9.2f %9.1f %9.2f %8.3f\n", run.run_name.function_name.c_str(), counter("us"),
                counter("GB/s"), counter("floor_us"), counter("ratio"));
    ratios_[run.report_label].push_back(counter("ratio"));
  }
  std::fflush(stdout);
}

void TableReporter::Finalize() {
  if (!ratios_.empty()) std::printf("\ntime over the floor, geometric mean\n");
  for (const auto& [label, ratios] : ratios_) {
    double logs = 0;
    for (const double ratio : ratios) logs += std::log(ratio);
    std::printf("%-44s %9.3f\n", label.c_str(), std::exp(logs / static_cast<double>(ratios.size())));
  }
}

}  // namespace narrowcast::bench
