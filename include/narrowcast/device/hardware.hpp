// The part of the abstraction that CUDA and HIP spell alike.
#pragma once

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif

#include <cstddef>
#include <cstdint>

#include "narrowcast/device/isa.hpp"

#define NC_DEVICE __device__ __forceinline__
#define NC_KERNEL __global__ __launch_bounds__(::narrowcast::device::kMaxThreads)
// For a kernel that is better off with more registers than with more resident threads.
#define NC_ROOMY_KERNEL __global__ __launch_bounds__(::narrowcast::device::kMaxThreads, 1)
#if defined(__HIP__)
#define NC_KERNEL_OF(threads, resident) __global__ __launch_bounds__(threads)
#define NC_IN_PLACE
#else
#define NC_KERNEL_OF(threads, resident) __global__ __launch_bounds__(threads, resident)
// Lets a kernel take the address of its argument without copying it to local memory.
#define NC_IN_PLACE __grid_constant__
#endif
// For one whose resident threads would else depend on the assembler. The count suits only this target.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
#define NC_KERNEL_WITHIN(registers) __global__ __maxnreg__(registers)
#else
#define NC_KERNEL_WITHIN(registers) NC_ROOMY_KERNEL
#endif
// At namespace scope only: nvcc silently leaves a function's static table full of zeros.
#define NC_TABLE static __device__ constexpr
#define NC_SHARED __shared__
#define NC_UNROLL _Pragma("unroll")
#define NC_NO_UNROLL _Pragma("unroll 1")

// compute_now() hides where a pointer came from, and a generic access is slower than a global one.
#if defined(__CUDA_ARCH__)
#define NC_ASSUME_GLOBAL(address) __builtin_assume(__isGlobal(address))
#else
#define NC_ASSUME_GLOBAL(address) static_cast<void>(0)
#endif

namespace narrowcast::device {

NC_DEVICE uint32_t thread_index() { return threadIdx.x; }
NC_DEVICE uint32_t block_index() { return blockIdx.x; }
NC_DEVICE uint32_t block_size() { return blockDim.x; }
NC_DEVICE void barrier() { __syncthreads(); }
NC_DEVICE uint32_t count_bits(uint64_t bits) { return __popcll(bits); }
NC_DEVICE uint32_t atomic_add(uint32_t* address, uint32_t value) { return atomicAdd(address, value); }

// Accessed through functions, so that the simulator can find races.
template <class T, int N>
struct alignas(16) Shared {
  T values[N];

  NC_DEVICE T load(uint32_t index) const { return values[index]; }
  NC_DEVICE void store(uint32_t index, T value) { values[index] = value; }
};

NC_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(128)
      std::byte nc_launch_shared[];  // NOLINT(*-static-initializers): it has none
  return nc_launch_shared;
}

template <class T>
NC_DEVICE T load_shared(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
NC_DEVICE void store_shared(void* address, const T& value) {
  *static_cast<T*>(address) = value;
}

// Never __restrict__ or __ldg: either lets the compiler move a load above wait_for_inputs().
template <class T>
NC_DEVICE T load(const void* address) {
  NC_ASSUME_GLOBAL(address);
  return *static_cast<const T*>(address);
}

template <class T>
NC_DEVICE void store(void* address, const T& value) {
  NC_ASSUME_GLOBAL(address);
  *static_cast<T*>(address) = value;
}

// What the runtime launches a kernel by.
template <class Args, void (*Kernel)(Args)>
const void* kernel_handle() {
  return reinterpret_cast<const void*>(Kernel);
}

}  // namespace narrowcast::device
