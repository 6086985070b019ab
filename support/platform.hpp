// GPU memory, streams and graphs for the tests and the benchmark. Failures throw.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <stdexcept>

#include "narrowcast/status.hpp"

namespace narrowcast::support {

inline void require(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

namespace gpu {

// Also makes the device current. Kernels are meant to touch only the `used` bytes from `margin` on, and the
// simulator holds them to it.
std::shared_ptr<std::byte> allocate(int device, size_t bytes, size_t margin, size_t used);

// These wait for all work on the device, before and after.
void copy(void* to, const void* from, size_t bytes);
void fill(void* to, std::byte value, size_t bytes);

// The rest is for real GPUs alone.
using Stream = std::shared_ptr<void>;
Stream make_stream();

// Records what `enqueue` puts on the stream. The result replays that, waits, and returns the microseconds.
std::function<double()> capture(const Stream& stream, const std::function<void()>& enqueue);

}  // namespace gpu
}  // namespace narrowcast::support
