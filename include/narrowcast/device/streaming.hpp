#pragma once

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

}  // namespace narrowcast::device
