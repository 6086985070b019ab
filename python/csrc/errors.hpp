// Some versions of torch turn every C++ exception into RuntimeError, so narrowcast/_core/ops.py tells ours
// apart by how their messages begin.
#pragma once

#include <stdexcept>
#include <string>

#include "narrowcast/status.hpp"

namespace narrowcast::python {

[[noreturn]] inline void refuse(const std::string& why) { throw std::invalid_argument("narrowcast: " + why); }

[[noreturn]] inline void out_of_memory(const std::string& what) {
  throw std::runtime_error("narrowcast is out of memory: " + what);
}

inline void raise_on_error(const Status& status) {
  if (status.code() == StatusCode::invalid_argument) refuse(status.message());
  if (!status.ok()) throw std::runtime_error(status.message());
}

}  // namespace narrowcast::python
