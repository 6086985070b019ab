// Hopper's barriers and clusters. Everything in this folder compiles for sm_90a alone.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"

namespace narrowcast::device::sm90 {

inline constexpr uint32_t kWarpgroupThreads = 128;

using ptx::shared_address;

// The block's dynamic shared memory. A kernel with no static shared memory gets this alignment.
template <class Storage>
NC_DEVICE Storage& dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char nc_shared[];  // NOLINT(*-static-initializers): it has none
  return *reinterpret_cast<Storage*>(nc_shared);
}

// The shuffle tells the compiler that the whole warp agrees.
NC_DEVICE uint32_t uniform(uint32_t value) { return shuffle(value, 0); }
NC_DEVICE uint32_t warp_index() { return uniform(thread_index() / 32); }
NC_DEVICE void sync_warp() { __syncwarp(); }

// The two halves of wait_for_inputs. One thread can start the next kernel for its whole block.
NC_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
NC_DEVICE void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

// Before loads that do not follow `wait_for_previous_kernel`, which could else find stale lines in L1.
NC_DEVICE void acquire_earlier_writes() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// True in one lane of a converged warp.
NC_DEVICE bool elected() {
  uint32_t result = 0;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF; selp.b32 %0, 1, 0, chosen; }"
               : "=r"(result));
  return result != 0;
}

// A barrier for the block's first `Threads` threads.
template <uint32_t Threads>
NC_DEVICE void sync_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

// Whether any thread of the warpgroup votes yes. There are up to 4 warpgroups.
NC_DEVICE bool any_in_warpgroup(uint32_t warpgroup, bool vote) {
  uint32_t any = 0;
  asm volatile(
      "{ .reg .pred vote; setp.ne.b32 vote, %2, 0; bar.red.or.pred vote, %1, 128, vote; selp.b32 %0, 1, 0, "
      "vote; }"
      : "=r"(any)
      : "r"(warpgroup + 12), "r"(uint32_t{vote})
      : "memory");
  return uniform(any) != 0;
}

// A barrier for two warps. There are up to 10 pairs.
NC_DEVICE void sync_pair(uint32_t pair) { asm volatile("bar.sync %0, 64;" ::"r"(pair + 2) : "memory"); }

NC_DEVICE uint32_t cluster_rank() {
  uint32_t rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Threads that have exited count as arrived. This form orders no memory access.
NC_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
NC_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The usual release also waits on global memory, which takes half a microsecond.
NC_DEVICE void cluster_arrive_after_shared_writes() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive_relaxed();
#else
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

// The same place in another block of the cluster.
NC_DEVICE uint32_t address_in(uint32_t rank, const void* pointer) {
  uint32_t address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

NC_DEVICE void load_from(uint32_t rank, const float* pointer, float (&values)[4]) {
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "r"(address_in(rank, pointer))
               : "memory");
}

// Every warp of a warpgroup must ask for the same number.
template <int Registers>
NC_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
NC_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

// One lane arrives at a barrier for its warp. racecheck does not see that this orders the other lanes'
// accesses too, so in a build for that tool they all arrive.
#ifdef NC_RACECHECK
inline constexpr uint32_t kArrivingLanes = 32;
#else
inline constexpr uint32_t kArrivingLanes = 1;
#endif

// An mbarrier. A phase ends when all its arrivals and all its expected bytes are in.
// NOLINTBEGIN(readability-make-member-function-const): the instructions change its state
class Barrier {
 public:
  NC_DEVICE void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  NC_DEVICE void init_for_warps(uint32_t warps) { init(warps * kArrivingLanes); }

  // Between `init` and the block's or cluster's barrier that publishes it.
  static NC_DEVICE void fence_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

  NC_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // A whole warp runs this, after its accesses.
  NC_DEVICE void arrive_for_warp(uint32_t lane) {
    sync_warp();
    if (lane < kArrivingLanes) arrive();
  }

  // At an address from `address_in`.
  static NC_DEVICE void arrive_in_cluster(uint32_t address) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }

  NC_DEVICE void expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  NC_DEVICE void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives when this thread's calls of `copy_word` and `copy_vector` so far have landed.
  NC_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // For the end of the phase of this parity. A new barrier counts as having ended an odd one.
  NC_DEVICE void wait(uint32_t parity) { wait(address(), parity); }

  static NC_DEVICE void wait(uint32_t address, uint32_t parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }

  // Whether `wait` would return at once. If so, it need not be called.
  static NC_DEVICE bool test(uint32_t address, uint32_t parity) {
    uint32_t ended = 0;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.b32 %0, 1, 0, "
        "done; }"
        : "=r"(ended)
        : "r"(address), "r"(parity)
        : "memory");
    return ended != 0;
  }

  NC_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};
// NOLINTEND(readability-make-member-function-const)

}  // namespace narrowcast::device::sm90
