// Scalar conversions between fp16 and fp32, for code that cannot assume F16C.
#pragma once

#include <bit>
#include <cstdint>

namespace moe_core::cpu {

// The difference between the exponent biases, in fp32's exponent field.
inline constexpr uint32_t kHalfExponentShift = (127 - 15) << 23;

inline float convert_half_to_float(uint16_t half) {
  const uint32_t magnitude = half & 0x7fff;
  const uint32_t shift = magnitude >= 0x7c00 ? 2 * kHalfExponentShift : kHalfExponentShift;
  const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<int>(magnitude) * 0x1p-24f);
  const uint32_t bits = magnitude < 0x400 ? subnormal : (magnitude << 13) + shift;
  return std::bit_cast<float>((half & 0x8000u) << 16 | bits);
}

// Rounds to nearest, ties to even.
inline uint16_t convert_float_to_half(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  const float absolute = std::bit_cast<float>(magnitude);
  if (!(absolute < 0x1p16f)) return sign | (absolute == absolute ? 0x7c00 : 0x7e00);
  // The ULP of 0.5f equals the spacing of fp16's subnormals, so this addition does the rounding.
  if (absolute < 0x1p-14f) return sign | (std::bit_cast<uint32_t>(absolute + 0.5f) & 0x7ff);
  return sign | (magnitude - kHalfExponentShift + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

}  // namespace moe_core::cpu
