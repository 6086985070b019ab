// The device abstraction. Kernels include this, and never test a vendor's macro.
//
// A back end defines, in narrowcast::device:
//   NC_DEVICE, NC_KERNEL, NC_ROOMY_KERNEL, NC_KERNEL_OF, NC_KERNEL_WITHIN, NC_IN_PLACE
//   NC_SHARED, NC_TABLE, NC_UNROLL, NC_NO_UNROLL
//   kMatrixUnits                                           each that isa() may name: one, on a GPU
//   isa, thread_index, block_index, block_size, kernel_handle
//   barrier, Shared, shuffle_xor, wave_max, atomic_add     every thread of the block or wave must take part
//   shuffle, ballot                                        likewise
//   load, store                                            at the type's alignment
//   shared_memory, load_shared, store_shared               the shared memory that is allocated at launch
//   compute_now, opaque, keep_load_order                   hints for the compiler
//   wait_for_inputs                                        before a kernel's first access to global memory
//   count_bits, divide, reciprocal, clamp, max_or_nan, max_magnitudes, widen_fp16, pack_halves
//   rough_exp2, rough_reciprocal, rough_rsqrt              within 2^-22; subnormals may count as zero
// and, with NC_HAS_PTX or NC_HAS_AMDGCN, that vendor's conversion and matrix instructions.
#pragma once

#if defined(NC_DEVICE_BACKEND_HEADER)
#include NC_DEVICE_BACKEND_HEADER
#elif defined(__HIP__)
#include "narrowcast/device/hip.hpp"
#elif defined(__CUDACC__)
#include "narrowcast/device/cuda.hpp"
#else
#error "narrowcast's device headers need a CUDA or HIP compiler; host code includes narrowcast/narrowcast.hpp"
#endif
