#pragma once

#include <benchmark/benchmark.h>

#include <map>
#include <ostream>
#include <string>
#include <vector>

namespace narrowcast::bench {

// A line for each measurement, then each label's geometric mean over its shapes.
class TableReporter : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& context) override;
  void ReportRuns(const std::vector<Run>& runs) override;
  void Finalize() override;

  // In the form that docs/performance.md describes.
  void write_json(std::ostream& file, const std::string& device) const;

 private:
  std::map<std::string, std::vector<double>> ratios_;
  std::vector<std::string> results_;  // in JSON
  bool has_products_ = false;
};

}  // namespace narrowcast::bench
