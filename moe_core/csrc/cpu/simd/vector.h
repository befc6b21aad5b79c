// SIMD primitives. This is the only file that depends on the instruction set.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#include "cpu/half.h"
#endif

#define MOE_INLINE __attribute__((always_inline))

namespace moe_core::cpu {
namespace {  // Internal linkage: one copy per instruction set.

// kTableSize is the number of floats that `lookup_table` indexes in one instruction.
#if defined(__AVX512F__)
constexpr const char* kInstructionSet = "avx512";
constexpr int kLanes = 16, kRegisterCount = 32, kTableSize = 16;
#elif defined(__AVX2__)
constexpr const char* kInstructionSet = "avx2";
constexpr int kLanes = 8, kRegisterCount = 16, kTableSize = 8;
#elif defined(__aarch64__)
constexpr const char* kInstructionSet = "neon";
constexpr int kLanes = 4, kRegisterCount = 32, kTableSize = 0;
#else
constexpr const char* kInstructionSet = "generic";
constexpr int kLanes = 4, kRegisterCount = 16, kTableSize = 0;
#endif

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kHasByteShuffle = true;
#else
constexpr bool kHasByteShuffle = false;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N = kLanes>
using Vector = typename VectorOf<T, N>::type;

using F32 = Vector<float>;
using U32 = Vector<uint32_t>;
using I32 = Vector<int32_t>;
using U16 = Vector<uint16_t>;
using I16 = Vector<int16_t>;

template <class T>
MOE_INLINE inline T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

template <class T>
MOE_INLINE inline void store(void* destination, T value) {
  std::memcpy(destination, &value, sizeof(T));
}

template <int N, class Body>
MOE_INLINE inline void static_for(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>) MOE_INLINE {
    (body(std::integral_constant<int, I>()), ...);
  }(std::make_integer_sequence<int, N>());
}

// The vector whose lane i is element(i).
template <class T, int N = kLanes, class Element>
MOE_INLINE inline Vector<T, N> make_vector(Element element) {
  return [&]<int... I>(std::integer_sequence<int, I...>) MOE_INLINE {
    return Vector<T, N>{static_cast<T>(element(I))...};
  }(std::make_integer_sequence<int, N>());
}

MOE_INLINE inline F32 splat(float value) { return value - F32{}; }

// Keeps GCC from reloading a value as the memory operand of each instruction that uses it.
MOE_INLINE inline F32 pin_to_register(F32 a) {
#if defined(__x86_64__)
  asm("" : "+v"(a));
#endif
  return a;
}

// Lane i of the result is lane Source(i) of the concatenation of a and b.
template <auto Source, class V>
MOE_INLINE inline V shuffle(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) MOE_INLINE {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Source(I)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Source(I)...});
#endif
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>());
}

template <int ElementBytes, int Half>
constexpr int get_interleaved_lane(int i) {
  constexpr int kCount = 16 / ElementBytes;
  return i / kCount * kCount + Half * kCount / 2 + i % kCount / 2 +
         i % 2 * kLanes * 4 / ElementBytes;
}

// Alternates the elements of type T in the low or high half of each 128-bit lane of a and b.
template <class T, int Half, class V>
MOE_INLINE inline V interleave(V a, V b) {
  using Elements = Vector<T, sizeof(V) / sizeof(T)>;
  return (V)shuffle<get_interleaved_lane<sizeof(T), Half>>((Elements)a, (Elements)b);
}

MOE_INLINE inline F32 fma(F32 a, F32 b, F32 c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// (a - 1) * b, rounded once for `a` in [1, 2). Given fma(a, b, -b), GCC would hold -b in a register
// of its own on x86-64, and without a hardware FMA the product would round first.
MOE_INLINE inline F32 multiply_fraction(F32 a, F32 b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_fmsub_ps(a, b, b);
#elif defined(__aarch64__)
  return fma(a, b, -b);
#else
  return (a - 1) * b;
#endif
}

// The AVX-512 intrinsics below take a full mask because GCC 12 warns about their plain forms.

// table[index % kTableSize]
MOE_INLINE inline F32 lookup_table(F32 table, U32 index) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)index, table);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(table, (__m256i)index);
#else
  return make_vector<float>([&](int i) { return table[index[i] % kLanes]; });
#endif
}

// Broadcasts 4, 8 or 16 bytes to the whole vector.
template <int Bytes>
MOE_INLINE inline U32 broadcast_bytes(const char* source) {
  if constexpr (Bytes == 4) return load<uint32_t>(source) + U32{};
  if constexpr (Bytes == 8) return (U32)(load<uint64_t>(source) + Vector<uint64_t, kLanes / 2>{});
#if defined(__AVX512F__)
  return (U32)_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(source));
#elif defined(__AVX2__)
  return (U32)_mm256_broadcastsi128_si256(load<__m128i>(source));
#else
  return load<U32>(source);
#endif
}

// Each byte of `control` indexes its 128-bit lane of `bytes`; 0x80 selects zero.
MOE_INLINE inline U32 shuffle_bytes(U32 bytes, U32 control) {
#if defined(__AVX512F__)
  return (U32)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)control);
#elif defined(__AVX2__)
  return (U32)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)control);
#elif defined(__aarch64__)
  return (U32)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)control);
#else
  const auto source = (Vector<uint8_t, 16>)bytes, indices = (Vector<uint8_t, 16>)control;
  return (U32)make_vector<uint8_t, 16>(
      [&](int i) MOE_INLINE { return indices[i] < 16 ? source[indices[i]] : 0; });
#endif
}

// GCC 12 splits a widening __builtin_convertvector in two, so x86 uses intrinsics.
MOE_INLINE inline U32 zero_extend(U16 a) {
#if defined(__AVX512F__)
  return (U32)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)a);
#elif defined(__AVX2__)
  return (U32)_mm256_cvtepu16_epi32((__m128i)a);
#else
  return __builtin_convertvector(a, U32);
#endif
}

MOE_INLINE inline U32 load_bytes(const char* source) {
#if defined(__AVX512F__)
  return (U32)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(source));
#elif defined(__AVX2__)
  return (U32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(source)));
#elif defined(__aarch64__)
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(source)))));
#else
  return __builtin_convertvector(load<Vector<uint8_t>>(source), U32);
#endif
}

MOE_INLINE inline I16 load_signed_bytes(const char* source) {
#if defined(__AVX512F__)
  return (I16)_mm256_cvtepi8_epi16(load<__m128i>(source));
#elif defined(__AVX2__)
  return (I16)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(source)));
#else
  return __builtin_convertvector(load<Vector<int8_t>>(source), I16);
#endif
}

MOE_INLINE inline F32 from_half(U16 bits) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)bits);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)bits);
#elif defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)bits);
#else
  return make_vector<float>([&](int i) { return convert_half_to_float(bits[i]); });
#endif
}

MOE_INLINE inline U16 to_half(F32 a) {
#if defined(__AVX512F__)
  return (U16)_mm512_maskz_cvtps_ph(0xffff, a, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (U16)_mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (U16)vcvt_f16_f32(a);
#else
  return make_vector<uint16_t>([&](int i) { return convert_float_to_half(a[i]); });
#endif
}

// The horizontal sums of four vectors, each with the same summation order.
MOE_INLINE inline Vector<float, 4> reduce_sum4(F32 a, F32 b, F32 c, F32 d) {
  const F32 ab = interleave<float, 0>(a, b) + interleave<float, 1>(a, b);
  const F32 cd = interleave<float, 0>(c, d) + interleave<float, 1>(c, d);
  const F32 abcd = interleave<double, 0>(ab, cd) + interleave<double, 1>(ab, cd);
  Vector<float, 4> sums{};
  static_for<kLanes / 4>([&](auto i) MOE_INLINE {
    sums += load<Vector<float, 4>>(reinterpret_cast<const char*>(&abcd) + 16 * i);
  });
  return sums;
}

}  // namespace
}  // namespace moe_core::cpu
