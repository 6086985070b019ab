#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "narrowcast/context.hpp"

namespace narrowcast::support {

using Bytes = std::vector<uint8_t>;

// As a float of any type this is NaN or huge, and as a code it is the highest.
inline constexpr uint8_t kPoison = 0x7F;

// Memory on any device, between guard bytes. It starts out poisoned.
class Buffer {
 public:
  Buffer() = default;
  // `data()` lies `misalignment` bytes past a multiple of 256.
  Buffer(Device device, size_t size, size_t misalignment = 0);
  Buffer(Device device, std::span<const uint8_t> contents, size_t misalignment = 0);

  std::byte* data() const { return memory_.get() + front_; }
  size_t size() const { return size_; }
  std::span<std::byte> span() const { return {data(), size_}; }

  void write(std::span<const uint8_t> contents, size_t offset = 0) const;
  void poison(size_t offset, size_t size) const;

  // Throws if a guard byte has changed.
  Bytes read() const;
  Bytes read(size_t offset, size_t size) const;

  // Fills the rest with copies of the first `period` bytes.
  void repeat(size_t period) const;

 private:
  void copy(void* to, const void* from, size_t size) const;
  void fill(std::byte* to, size_t size) const;

  Device device_{};
  std::shared_ptr<std::byte> memory_;
  size_t front_ = 0;
  size_t size_ = 0;
  size_t back_ = 0;
};

template <class T>
Buffer buffer_of(Device device, const std::vector<T>& values) {
  return {device, {reinterpret_cast<const uint8_t*>(values.data()), values.size() * sizeof(T)}};
}

}  // namespace narrowcast::support
