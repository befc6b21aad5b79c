// Barriers between warps and between kernels, and barriers to compiler optimizations.
#pragma once

#include "ptx/memory.cuh"

// Synchronizes `Threads` threads of the block. `__syncthreads` uses barrier 0.
template <int Threads>
inline void named_barrier_sync(int barrier_id) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier_id), "n"(Threads) : "memory");
}

struct MBarrier {
  uint64 state;

  void init(int arrival_count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(to_shared_address(this)),
                 "r"(arrival_count)
                 : "memory");
  }

  void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(
                     to_shared_address(this))
                 : "memory");
  }

  // Returns once `phase` is complete. Phase -1 is complete after `init`.
  void wait(uint32 phase) {
    asm volatile(
        "{ .reg .pred complete; retry:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 complete, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 complete, [%0], %1;\n"
#endif
        "@!complete bra retry; }" ::"r"(to_shared_address(this)),
        "r"(phase % 2)
        : "memory");
  }
};

// Programmatic dependent launch (PDL): lets the next kernel start before this one ends. That kernel
// calls `pdl_wait` before it reads this one's output.
inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Stops ptxas from sinking earlier loads to their uses, which would serialize them. ptxas moves no
// instruction across a performance-monitor event, and this one triggers no counter.
inline void scheduling_barrier() { asm volatile("pmevent.mask 0;" ::: "memory"); }

// Makes `value` opaque to the compiler, which would otherwise rematerialize it in every iteration
// of a main loop that is bound by instruction issue.
template <class T>
inline T keep_in_register(T value) {
  if constexpr (sizeof(T) == 8) {
    asm("" : "+l"(value));
  } else {
    asm("" : "+r"(value));
  }
  return value;
}
