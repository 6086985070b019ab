#include "bench/report.hpp"

#include <cmath>
#include <cstdio>

namespace narrowcast::bench {

bool TableReporter::ReportContext(const Context& /*context*/) {
  std::printf("%-44s %10s %9s %10s %8s\n", "operation/shape", "µs", "GB/s", "floor µs", "ratio");
  return true;
}

void TableReporter::ReportRuns(const std::vector<Run>& runs) {
  for (const Run& run : runs) {
    if (run.run_type != Run::RT_Iteration || !run.counters.contains("ratio")) continue;
    const auto counter = [&run](const char* name) { return run.counters.at(name).value; };
    std::printf("%-44s %9.2f %9.1f %9.2f %8.3f\n", run.run_name.function_name.c_str(), counter("us"),
                counter("GB/s"), counter("floor_us"), counter("ratio"));
    ratios_[run.report_label].push_back(counter("ratio"));
  }
  std::fflush(stdout);
}

void TableReporter::Finalize() {
  std::printf("\ntime over the floor, geometric mean\n");
  for (const auto& [label, ratios] : ratios_) {
    double logs = 0;
    for (const double ratio : ratios) logs += std::log(ratio);
    std::printf("%-44s %9.3f\n", label.c_str(), std::exp(logs / static_cast<double>(ratios.size())));
  }
}

}  // namespace narrowcast::bench
