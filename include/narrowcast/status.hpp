#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace narrowcast {

enum class StatusCode : uint8_t {
  ok,
  invalid_argument,  // nothing was written
  unavailable,       // no such device, or no code for it in this build; nothing was written
  device_error,      // the GPU runtime refused a launch
};

// The outcome of an operation. A failure's message names the argument, what it was and what is needed.
class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == StatusCode::ok; }
  StatusCode code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  StatusCode code_ = StatusCode::ok;
  std::string message_;
};

}  // namespace narrowcast

#define NC_RETURN_IF_ERROR(expression)                                                    \
  do {                                                                                    \
    if (::narrowcast::Status nc_status = (expression); !nc_status.ok()) return nc_status; \
  } while (false)
