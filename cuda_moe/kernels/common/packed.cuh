// Two 16-bit floats in one register, the operand format of tensor cores.
#pragma once

#include "common/types.cuh"

using bfloat162 = uint32;

inline float low_to_float(bfloat162 value) { return __uint_as_float(value << 16); }
inline float high_to_float(bfloat162 value) { return __uint_as_float(value & 0xffff0000); }

// ptxas folds both broadcasts into an operand modifier of the consuming instruction.
inline bfloat162 broadcast_low(bfloat162 value) {
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a}; }" : "+r"(value));
  return value;
}

// Truncates `value` unless it is exactly representable in bf16.
inline bfloat162 broadcast_bf16(float value) {
  bfloat162 result = __float_as_uint(value);
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b}; }" : "+r"(result));
  return result;
}

// FMA is the only bf16 arithmetic on sm_80, so the other operations are built on it.
inline bfloat162 bfloat162_fma(bfloat162 a, bfloat162 b, bfloat162 c) {
  bfloat162 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

inline bfloat162 bfloat162_add(bfloat162 a, float b) {
  return bfloat162_fma(a, broadcast_bf16(1), broadcast_bf16(b));
}

inline bfloat162 bfloat162_mul(bfloat162 a, bfloat162 b) {
  return bfloat162_fma(a, b, broadcast_bf16(-0.0f));
}

inline bfloat162 bfloat162_scale(bfloat162 a, float b) {
  return bfloat162_mul(a, broadcast_bf16(b));
}

// Two wider floats as a sum of bf16 terms, largest first, as in bf16x3 emulation. Each term adds 8
// significand bits, so the bf16 MMA serves every dtype, with fp32's exponent range.
template <int Terms>
struct SplitBf16 {
  bfloat162 term[Terms];
};

template <class T>
constexpr int kSplitTermsOf = is_same_v<T, bfloat16>  ? 1
                              : is_same_v<T, float16> ? 2
                                                      : 3;

template <int Terms>
inline SplitBf16<Terms> split_bf16(float a, float b) {
  SplitBf16<Terms> result;
#pragma unroll
  for (int i = 0; i < Terms - 1; ++i) {
    result.term[i] = __byte_perm(__float_as_uint(a), __float_as_uint(b), 0x7632);
    a -= low_to_float(result.term[i]);
    b -= high_to_float(result.term[i]);
  }
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result.term[Terms - 1]) : "f"(b), "f"(a));
  return result;
}

// Has the precision that fp16 outputs need in a single term, but so small an exponent range that
// each row is first scaled by a power of two. The array matches the interface of `SplitBf16`.
struct half2 {
  uint32 term[1];
};

inline half2 to_half2(float a, float b) {
  half2 result;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result.term[0]) : "f"(b), "f"(a));
  return result;
}

inline half2 half2_fma(half2 a, half2 b, half2 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a.term[0]) : "r"(b.term[0]), "r"(c.term[0]));
  return a;
}

inline half2 half2_mul(half2 a, half2 b) { return half2_fma(a, b, {0x80008000}); }

// The power of two that scales `amax` into [2^14, 2^15). It and its reciprocal are normal floats.
inline float get_fp16_normalizer(float amax) {
  return __uint_as_float(268 - min(max(__float_as_uint(amax) >> 23, 15u), 254u) << 23);
}

inline float invert_power_of_two(float power) {
  return __uint_as_float(0x7f000000 - __float_as_uint(power));
}
