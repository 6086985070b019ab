// The plans that narrowcast/_core/tuning_table.py and _tools/tune.py give the matmul operators.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "narrowcast/tuning.hpp"

namespace narrowcast::python {

class InstalledTable {
 public:
  static std::shared_ptr<const TuningTable> get() {
    const std::scoped_lock lock(mutex);
    return table;
  }

  static void set(std::shared_ptr<const TuningTable> replacement) {
    const std::scoped_lock lock(mutex);
    table = std::move(replacement);
  }

 private:
  static inline std::mutex mutex;
  static inline std::shared_ptr<const TuningTable> table;
};

// Not an operator argument, since each one costs every call time.
inline thread_local std::optional<LinearPlan> forced_plan;

}  // namespace narrowcast::python
