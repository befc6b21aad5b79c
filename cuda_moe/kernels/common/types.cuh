// Scalar types, type traits and conversions. NVRTC ships no standard or CUDA headers.
#pragma once

using int8 = signed char;
using uint8 = unsigned char;
using int16 = short;
using uint16 = unsigned short;
using int32 = int;
using uint32 = unsigned;
using int64 = long long;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;
struct bfloat16 {
  uint16 bits;
};
struct float16 {
  uint16 bits;
};
struct e4m3 {
  uint8 bits;
};
struct e8m0 {
  uint8 bits;
};

// The element type of an optional operand that is absent.
struct None {};

template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;
template <class T>
constexpr bool is_present_v = !is_same_v<T, None>;

template <bool Condition, class A, class B>
struct conditional {
  using type = A;
};
template <class A, class B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool Condition, class A, class B>
using conditional_t = typename conditional<Condition, A, B>::type;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int const_min(int a, int b) { return a < b ? a : b; }
constexpr int const_max(int a, int b) { return a > b ? a : b; }

inline float to_float(float value) { return value; }
inline float to_float(double value) { return value; }
inline float to_float(bfloat16 value) { return __uint_as_float(uint32(value.bits) << 16); }

inline float to_float(float16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

// Shifted into fp16's bit fields, an e4m3 is 256 times too small, subnormals included.
inline float to_float(e4m3 value) {
  const uint32 magnitude = value.bits & 0x7f;
  const uint16 bits = (value.bits & 0x80) << 8 | magnitude << 7 | (magnitude == 0x7f) << 14;
  return to_float(float16{bits}) * 256;
}

// An e8m0 is fp32's exponent field, except for 0 and 255. fmaxf maps 0 to 2^-127, and the FMA
// maps 255 from infinity to NaN.
inline float to_float(e8m0 value) {
  const float power = fmaxf(__uint_as_float(uint32(value.bits) << 23), 0x1p-127f);
  return fmaf(power, 0, power);
}

template <class T>
inline T from_float(float value) {
  T result;
  if constexpr (is_same_v<T, bfloat16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else if constexpr (is_same_v<T, float16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else {
    result = value;
  }
  return result;
}
