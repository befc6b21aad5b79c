// Asynchronous copies from global to shared memory.
#pragma once

#include "ptx/memory.cuh"

// Reads the first `src_bytes` bytes, and zero-fills the rest.
template <int Bytes, CacheHint Hint = CacheHint::none>
inline void cp_async(uint32 dst, const void* src, int src_bytes = Bytes) {
  if constexpr (Bytes == 16 && Hint != CacheHint::none) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(dst), "l"(src),
                 "r"(src_bytes));
  } else if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(dst), "l"(src),
                 "r"(src_bytes));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(dst), "l"(src), "n"(Bytes),
                 "r"(src_bytes));
  }
}

inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's commit groups are in flight.
template <int Pending>
inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// wgmma reads shared memory through the async proxy, which barriers alone do not order.
inline void fence_async_proxy() {
#if __CUDA_ARCH__ == 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}
