// Logic and special-function instructions that the compiler does not select by itself.
#pragma once

#include "common/types.cuh"

// (a & mask) | bits. With two constant operands the compiler would emit two instructions.
inline uint32 lop3_and_or(uint32 a, uint32 mask, uint32 bits) {
  uint32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(bits));
  return result;
}

// (a & mask) | (b & ~mask). The compiler would merge `mask` with later masks.
inline uint32 lop3_select(uint32 mask, uint32 a, uint32 b) {
  uint32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// `__byte_perm` without its mask: the high bit of each of the four selectors must be clear.
inline uint32 permute_bytes(uint32 low, uint32 high, uint32 selectors) {
  uint32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

inline float exp2_approx_ftz(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

inline float rcp_approx_ftz(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}
