// Hopper's warpgroup instructions (sm_90a).
#pragma once

#include "ptx/mma.cuh"

// m64n(8 * Fragments)k16, with A in registers and B in shared memory. The instruction lists every
// accumulator register, so the host generates a specialization for each width.
template <int Fragments>
void wgmma(Accumulator* accumulators, uint32 a0, uint32 a1, uint32 a2, uint32 a3,
           uint64 descriptor);

inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

template <int Registers>
inline void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
inline void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
