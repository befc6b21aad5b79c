// Vector conversions between fp32 and the storage types.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace moe_core::cpu {
namespace {

MOE_INLINE inline F32 load_e4m3_unscaled(const char* source) {
  // Shifted to fp16's bit positions, an e4m3 is scaled by 2^-8, subnormals included. Incrementing
  // the magnitude carries into bit 14 only for NaN, which completes fp16's NaN exponent.
  const U16 shifted = (U16)load_signed_bytes(source) << 7;
  const U16 magnitude = shifted & 0x3f80;
  return from_half((shifted & 0xbf80) | ((magnitude + 0x80) & 0x4000));
}

template <ScalarType Type>
MOE_INLINE inline F32 load_as_fp32(const char* source) {
  if constexpr (Type == ScalarType::Float32) {
    return load<F32>(source);
  } else if constexpr (Type == ScalarType::BFloat16) {
    return (F32)(zero_extend(load<U16>(source)) << 16);
  } else if constexpr (Type == ScalarType::Float16) {
    return from_half(load<U16>(source));
  } else if constexpr (Type == ScalarType::E4M3) {
    return load_e4m3_unscaled(source) * 256.0f;
  } else {
    static_assert(Type == ScalarType::E8M0, "No conversion to fp32 for this scalar type.");
    // An e8m0 is fp32's exponent field. The top mantissa bit turns 0 into 2^-127 and 255 into NaN.
    const U32 exponent = load_bytes(source);
    return (F32)(exponent << 23 | (((exponent + 1) & 0xfe) == 0 ? U32{} + (1u << 22) : U32{}));
  }
}

// Reads at most `count` values; the remaining lanes are decoded from zero bytes.
template <ScalarType Type>
MOE_INLINE inline F32 load_as_fp32(const char* source, ptrdiff_t count) {
  if (count >= kLanes) return load_as_fp32<Type>(source);
  char padded[sizeof(F32)] = {};
  if (count > 0) std::memcpy(padded, source, count * get_byte_size(Type));
  return load_as_fp32<Type>(padded);
}

template <ScalarType Type>
MOE_INLINE inline auto convert_from_fp32(F32 a) {
  if constexpr (Type == ScalarType::Float16) {
    return to_half(a);
  } else if constexpr (Type == ScalarType::BFloat16) {
    const U32 bits = (U32)a;
    const U32 nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(a == a ? nearest_even : U32{} + 0x7fc0, U16);
  } else {
    static_assert(Type == ScalarType::Float32, "No conversion from fp32 for this scalar type.");
    return a;
  }
}

// Writes at most `count` values.
template <ScalarType Type>
MOE_INLINE inline void store_as(char* destination, F32 a, ptrdiff_t count) {
  const auto stored = convert_from_fp32<Type>(a);
  if (count >= kLanes) return store(destination, stored);
  if (count > 0) std::memcpy(destination, &stored, count * get_byte_size(Type));
}

template <ScalarType Type>
using TypeTag = std::integral_constant<ScalarType, Type>;

// Calls body with `type` as a compile-time constant.
template <class Body>
MOE_INLINE inline auto dispatch_float_type(ScalarType type, Body body) {
  if (type == ScalarType::BFloat16) return body(TypeTag<ScalarType::BFloat16>());
  if (type == ScalarType::Float16) return body(TypeTag<ScalarType::Float16>());
  return body(TypeTag<ScalarType::Float32>());
}

// Loads the vector at element `first` of a row of `count` floats, zero-padded.
MOE_INLINE inline F32 load_floats(FloatPointer floats, int first, int count) {
  return dispatch_float_type(floats.type, [&](auto type) MOE_INLINE {
    return load_as_fp32<type>(floats.data + first * get_byte_size(type), count - first);
  });
}

}  // namespace
}  // namespace moe_core::cpu
