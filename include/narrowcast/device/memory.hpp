// Global memory accesses whose size or alignment is known only at run time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/problem/operands.hpp"

namespace narrowcast::device {

// `alignment` is a power of two.
NC_DEVICE bool is_aligned(const void* address, uint32_t alignment) {
  return (reinterpret_cast<uintptr_t>(address) & (alignment - 1)) == 0;
}

// `size` is 1, 2, 4 or 8, and divides the address.
NC_DEVICE uint64_t load_bits(const void* address, uint32_t size) {
  if (size == 8) return load<uint64_t>(address);
  if (size == 4) return load<uint32_t>(address);
  return size == 2 ? load<uint16_t>(address) : load<uint8_t>(address);
}

NC_DEVICE void store_bits(void* address, uint32_t size, uint64_t bits) {
  if (size == 8) return store(address, bits);
  if (size == 4) return store(address, static_cast<uint32_t>(bits));
  if (size == 2) return store(address, static_cast<uint16_t>(bits));
  store(address, static_cast<uint8_t>(bits));
}

// The first `count` of `size` bytes, at any address; the others read as zero.
NC_DEVICE uint64_t load_bytes(const std::byte* address, uint32_t size, uint32_t count) {
  if (count == size && is_aligned(address, size)) return load_bits(address, size);
  uint64_t bits = 0;
  NC_UNROLL
  for (uint32_t i = 0; i < 8; ++i) {
    if (i < count) bits |= uint64_t{load<uint8_t>(address + i)} << (8 * i);
  }
  return bits;
}

NC_DEVICE void store_bytes(std::byte* address, uint32_t size, uint32_t count, uint64_t bits) {
  if (count == size && is_aligned(address, size)) return store_bits(address, size, bits);
  NC_UNROLL
  for (uint32_t i = 0; i < 8; ++i) {
    if (i < count) store(address + i, static_cast<uint8_t>(bits >> (8 * i)));
  }
}

NC_DEVICE uint32_t load_element(const problem::Array& array, uint64_t index) {
  return static_cast<uint32_t>(load_bits(array.at(index), size_of(array.dtype)));
}

NC_DEVICE void store_element(const problem::Array& array, uint64_t index, uint32_t bits) {
  store_bits(array.at(index), size_of(array.dtype), bits);
}

NC_DEVICE float load_float(const problem::Array& array, uint64_t index) {
  return to_float(array.dtype, load_element(array, index));
}

NC_DEVICE float load_global_scale(const problem::Array& array) {
  return array ? load<float>(array.data) : 1.0F;
}

// Several of an array's 16- or 32-bit floats, whose loads are all in flight until the first `get`.
template <int N>
class PendingFloats {
 public:
  template <class Index>
  NC_DEVICE PendingFloats(const problem::Array& array, bool wanted, float otherwise, Index index)
      : dtype_(array && wanted ? array.dtype : DType::fp32) {
    NC_UNROLL
    for (uint32_t& bits : bits_) bits = formats::bits_of(otherwise);
    if (!array || !wanted) return;
    if (dtype_ == DType::fp32) {
      load_each<uint32_t>(array, index);
    } else {
      load_each<uint16_t>(array, index);
    }
  }

  NC_DEVICE float get(int i) const {
    return dtype_ == DType::fp32 ? formats::float_of(bits_[i]) : widen_pair(dtype_, bits_[i]).low;
  }

 private:
  template <class T, class Index>
  NC_DEVICE void load_each(const problem::Array& array, Index index) {
    NC_UNROLL
    for (int i = 0; i < N; ++i) bits_[i] = load<T>(reinterpret_cast<const T*>(array.data) + index(i));
  }

  DType dtype_;
  uint32_t bits_[N];
};

}  // namespace narrowcast::device
