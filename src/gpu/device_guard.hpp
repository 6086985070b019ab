#pragma once

namespace narrowcast::gpu {

// Makes a device current for a scope, by the runtime's GetDevice, SetDevice and GetLastError.
// Going back creates a context on the previous device if it had none, so callers do well to select first.
template <auto Get, auto Set, auto ClearError>
class DeviceGuard {
 public:
  using Error = decltype(Set(0));

  explicit DeviceGuard(int device) : error_(Get(&previous_)) {
    if (error_ != Error{} || previous_ == device) return;
    error_ = Set(device);
    changed_ = error_ == Error{};
  }

  ~DeviceGuard() {
    if (changed_ && Set(previous_) != Error{}) static_cast<void>(ClearError());
  }

  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

  Error error() const { return error_; }

 private:
  int previous_ = 0;
  bool changed_ = false;
  Error error_;
};

}  // namespace narrowcast::gpu
