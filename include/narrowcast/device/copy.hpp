// Copies from global to shared memory that run while a thread multiplies: by cp.async on NVIDIA, and through
// registers on AMD. A thread starts its copies and commits them. Later it finishes them and waits, and after
// a barrier any thread may read them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/device.hpp"

namespace narrowcast::device {

// One copy of 16 bytes at a time. Bytes that are not `inside` their tensor are not read, and become zeros.
template <bool Async>
class VectorCopy {
 public:
  NC_DEVICE void start(std::byte* /*to*/, const std::byte* from, bool inside) {
    held_ = {};
    if (inside) held_ = load<Words<4>>(from);
  }

  NC_DEVICE void finish(std::byte* to) const { store_shared(to, held_); }
  NC_DEVICE void finish_word(std::byte* to, int index) const { store_shared(to, held_.word[index]); }

  static NC_DEVICE void commit() {}

  // Until no more than `Pending` of the latest commits are in flight.
  template <int Pending>
  static NC_DEVICE void wait() {}

 private:
  Words<4> held_;
};

#ifdef NC_HAS_PTX
template <>
class VectorCopy<true> {
 public:
  static NC_DEVICE void start(std::byte* to, const std::byte* from, bool inside) {
    ptx::cp_async(to, from, inside);
  }
  static NC_DEVICE void finish(std::byte* /*to*/) {}
  static NC_DEVICE void commit() { ptx::cp_async_commit_group(); }

  template <int Pending>
  static NC_DEVICE void wait() {
    ptx::cp_async_wait_group<Pending>();
  }
};
#endif

}  // namespace narrowcast::device
