// Global memory instructions with cache hints, and address-space conversions.
#pragma once

#include "common/types.cuh"

inline uint32 to_shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

inline const char* from_shared_address(uint32 address) {
  return static_cast<const char*>(__cvta_shared_to_generic(address));
}

// `rows + row * Width` in one instruction, where the compiler would emit four.
template <uint32 Width, class T>
inline T* get_row_pointer(T* rows, uint32 row) {
  T* result;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(result) : "r"(row), "n"(Width * sizeof(T)), "l"(rows));
  __builtin_assume(__isGlobal(result));
  return result;
}

// Safe before `pdl_wait`: the previous kernel's stores also go through L2.
template <class T>
inline void prefetch_l2(const T* address) {
  if constexpr (is_present_v<T>) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// `streaming` and `prefetch_line` prefetch the whole 128-byte cache line into L2.
enum class CacheHint {
  none,
  // The address is in shared memory.
  shared_memory,
  // Other lanes read the rest of the line at the same time, so it is evicted first.
  streaming,
  // The next K block reads the rest of the line. `streaming` would often evict it too early.
  prefetch_line,
};

// The loads are volatile and clobber memory, so that none is reordered across `pdl_wait`.
template <int Bytes, CacheHint Hint = CacheHint::none>
inline void load_global(uint32* dst, const char* src) {
  if constexpr (Hint == CacheHint::shared_memory) {
    if constexpr (Bytes == 16) {
      const uint4 words = *reinterpret_cast<const uint4*>(src);
      dst[0] = words.x, dst[1] = words.y, dst[2] = words.z, dst[3] = words.w;
    } else {
      static_assert(Bytes == 16, "Rows in shared memory must be multiples of 16 bytes");
    }
  } else if constexpr (Bytes == 16 && Hint == CacheHint::streaming) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(dst[0]), "=r"(dst[1]), "=r"(dst[2]), "=r"(dst[3])
                 : "l"(src)
                 : "memory");
  } else if constexpr (Bytes == 16 && Hint == CacheHint::prefetch_line) {
    asm volatile("ld.global.cg.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(dst[0]), "=r"(dst[1]), "=r"(dst[2]), "=r"(dst[3])
                 : "l"(src)
                 : "memory");
  } else if constexpr (Bytes == 16) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(dst[0]), "=r"(dst[1]), "=r"(dst[2]), "=r"(dst[3])
                 : "l"(src)
                 : "memory");
  } else if constexpr (Bytes == 8) {
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];"
                 : "=r"(dst[0]), "=r"(dst[1])
                 : "l"(src)
                 : "memory");
  } else if constexpr (Bytes == 4 && Hint != CacheHint::none) {
    asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(dst[0]) : "l"(src) : "memory");
  } else if constexpr (Bytes == 2 && Hint != CacheHint::none) {
    asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=r"(dst[0]) : "l"(src) : "memory");
  } else if constexpr (Bytes == 4) {
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(dst[0]) : "l"(src) : "memory");
  } else if constexpr (Bytes == 2) {
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(dst[0]) : "l"(src) : "memory");
  } else {
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(dst[0]) : "l"(src) : "memory");
  }
}

// `EvictLast` keeps an output in L2 for the next kernel. Streaming weights would otherwise evict it
// to DRAM first.
template <int Bytes, bool EvictLast>
inline void store_global(void* dst, const uint32* src) {
  if constexpr (EvictLast && Bytes >= 4) {
    uint64 policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
    if constexpr (Bytes == 16) {
      asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%2, %3, %4, %5}, %1;" ::"l"(dst),
                   "l"(policy), "r"(src[0]), "r"(src[1]), "r"(src[2]), "r"(src[3])
                   : "memory");
    } else if constexpr (Bytes == 8) {
      asm volatile("st.global.L2::cache_hint.v2.u32 [%0], {%2, %3}, %1;" ::"l"(dst), "l"(policy),
                   "r"(src[0]), "r"(src[1])
                   : "memory");
    } else {
      asm volatile("st.global.L2::cache_hint.u32 [%0], %2, %1;" ::"l"(dst), "l"(policy), "r"(src[0])
                   : "memory");
    }
  } else if constexpr (Bytes == 16) {
    *static_cast<uint4*>(dst) = {src[0], src[1], src[2], src[3]};
  } else if constexpr (Bytes == 8) {
    *static_cast<uint2*>(dst) = {src[0], src[1]};
  } else {
    *static_cast<conditional_t<Bytes == 4, uint32, uint16>*>(dst) = src[0];
  }
}
