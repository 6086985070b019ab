// Asynchronous copies: boxes of a tensor by TMA, and single words and vectors.
#pragma once

#include <cstdint>

#include "narrowcast/device/sm90/barrier.hpp"

namespace narrowcast::device::sm90 {

// Where a box begins in a [matrices, rows, bytes] tensor. Loads past an edge give zeros, and stores are cut.
struct BoxOrigin {
  uint32_t byte;
  uint32_t row;
  uint32_t matrix;
};

// Not evict_normal: with that hint, L2 does not merge the requests of blocks that read the same line.
NC_DEVICE uint64_t cache_policy(bool evict_first) {
  uint64_t policy = 0;
  if (evict_first) {  // NOLINT(bugprone-branch-clone): the instructions differ
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// Each `map` is a tensor map in the kernel's arguments.
NC_DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// Into L2, which every write passes through. So unlike a load, this is safe before wait_for_inputs.
NC_DEVICE void prefetch_box(const void* map, BoxOrigin at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map), "r"(at.byte),
               "r"(at.row), "r"(at.matrix));
}

NC_DEVICE void load_box(void* to, const void* map, BoxOrigin at, Barrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(map), "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(barrier.address()), "l"(policy)
      : "memory");
}

NC_DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Both addresses and the size are multiples of 16.
NC_DEVICE void prefetch_bytes(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

NC_DEVICE void load_bytes(void* to, const void* from, uint32_t bytes, Barrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// To the same place, and the same barrier, in both blocks of a cluster of two.
NC_DEVICE void load_box_for_pair(void* to, const void* map, BoxOrigin at, Barrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::"
      "cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(shared_address(to)),
      "l"(map), "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(barrier.address()), "h"(uint16_t{3}),
      "l"(policy)
      : "memory");
}

// Each thread that wrote shared memory calls this before TMA or wgmma reads it.
NC_DEVICE void fence_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

NC_DEVICE void store_box(const void* map, BoxOrigin at, const void* from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(map),
               "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(shared_address(from))
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until all but this thread's last `Pending` stores have read their shared memory.
template <int Pending>
NC_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// A branch in place of `wanted` would cost each copy about 90 cycles.
NC_DEVICE void copy_word(void* to, const void* from, bool wanted) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted cp.async.ca.shared.global [%0], [%1], 4; }" ::
          "r"(shared_address(to)),
      "l"(from), "r"(uint32_t{wanted})
      : "memory");
}

// Likewise with no branch.
NC_DEVICE void store_word(void* to, uint32_t word, bool wanted) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted st.global.b32 [%0], %1; }" ::"l"(to),
               "r"(word), "r"(uint32_t{wanted})
               : "memory");
}

// Copies 16 bytes, or writes zeros if they are not `inside` the tensor. Both addresses are multiples of 16.
NC_DEVICE void copy_vector(void* to, const void* from, bool inside) { ptx::cp_async<256>(to, from, inside); }

NC_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
NC_DEVICE Words<4> load_matrices(uint32_t row) { return ptx::ldmatrix(row); }

NC_DEVICE void store_matrices(void* row, const Words<4>& pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(pairs.word[0]), "r"(pairs.word[1]), "r"(pairs.word[2]), "r"(pairs.word[3])
               : "memory");
}

}  // namespace narrowcast::device::sm90
