// Loads that tell the caches how they will be used.
#pragma once

#include <cstddef>

#include "narrowcast/device/device.hpp"

namespace narrowcast::device {

// As `load`, for bytes that will not be read again: where it can be told, the cache drops them first.
NC_DEVICE Words<4> load_for_last_time(const void* address) {
#ifdef __CUDA_ARCH__
  Words<4> words{};
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.word[0]), "=r"(words.word[1]), "=r"(words.word[2]), "=r"(words.word[3])
               : "l"(address)
               : "memory");
  return words;
#else
  return load<Words<4> >(address);
#endif
}

// As `load`, for bytes that were complete before this kernel could start. It passes by L1, which may hold
// stale lines until `wait_for_inputs`.
template <int N>
NC_DEVICE Words<N> load_before_wait(const std::byte* address) {
#ifdef __CUDA_ARCH__
  Words<N> words{};
  NC_UNROLL
  for (int i = 0; i < N; i += 4) {
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.word[i]), "=r"(words.word[i + 1]), "=r"(words.word[i + 2]),
                   "=r"(words.word[i + 3])
                 : "l"(address + 4 * i)
                 : "memory");
  }
  return words;
#else
  wait_for_inputs();
  return load<Words<N> >(address);
#endif
}

}  // namespace narrowcast::device
