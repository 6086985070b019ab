#include "bench/report.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iomanip>
#include <sstream>
#include <utility>

#include "bench/command_line.hpp"

namespace narrowcast::bench {
namespace {

// A run's name is OPERATION/SHAPE, and then any /VARIANT.
std::string json_of(const benchmark::BenchmarkReporter::Run& run) {
  const std::string& title = run.run_name.function_name;
  std::vector<std::string> parts = split(title, '/');
  std::ranges::replace(parts[1], 'x', ',');
  const std::string variant = parts.size() > 2 ? title.substr(parts[0].size() + parts[1].size() + 2) : "";
  std::ostringstream text;
  text << R"({"operation": )" << std::quoted(parts[0]) << R"(, "shape": [)" << parts[1] << R"(], "variant": )"
       << std::quoted(variant) << R"(, "us": {"narrowcast": )" << run.counters.at("us").value << '}';
  if (run.counters.contains("floor_us")) text << R"(, "floor_us": )" << run.counters.at("floor_us").value;
  return text.str() + '}';
}

}  // namespace

bool TableReporter::ReportContext(const Context& /*context*/) { return true; }

void TableReporter::ReportRuns(const std::vector<Run>& runs) {
  for (const Run& run : runs) {
    if (run.run_type != Run::RT_Iteration || !run.counters.contains("us")) continue;
    results_.push_back(json_of(run));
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

void TableReporter::write_json(std::ostream& file, const std::string& device) const {
  file << R"({"device": )" << std::quoted(device) << R"(, "versions": {"narrowcast": )"
       << std::quoted(build_info().version) << R"(}, "failures": [], "results": [)";
  for (size_t i = 0; i < results_.size(); ++i) file << (i == 0 ? "\n" : ",\n") << results_[i];
  file << "]}\n";
}

}  // namespace narrowcast::bench
