// Elementary functions of vectors.
#pragma once

#include <numbers>

#include "cpu/simd/vector.h"

namespace moe_core::cpu {
namespace {

// These propagate a NaN in `a`, as NumPy's minimum and maximum do.
MOE_INLINE inline F32 clamp_max(F32 a, float bound) { return a > bound ? splat(bound) : a; }
MOE_INLINE inline F32 clamp_min(F32 a, float bound) { return a < bound ? splat(bound) : a; }

// e^z = 2^n e^r, for |z| <= 87. Adding 1.5 * 2^23 rounds to an integer and leaves it in the low
// bits.
MOE_INLINE inline F32 exp_bounded(F32 z) {
  constexpr float kRoundingBias = 0x1.8p23f, kLn2High = 0x1.62e4p-1f;
  constexpr float kLn2Low = std::numbers::ln2 - kLn2High;
  const F32 rounded = fma(z, splat(std::numbers::log2e_v<float>), splat(kRoundingBias));
  const F32 n = rounded - kRoundingBias;
  const F32 r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), z));
  F32 series = splat(1);
  for (int term = 7; term > 0; --term) series = fma(series, r * (1.0f / term), splat(1));
  return (F32)((U32)series + ((U32)rounded << 23));
}

MOE_INLINE inline F32 sigmoid(F32 z) {
  return z < -87 ? F32{} : 1 / (1 + exp_bounded(-clamp_max(clamp_min(z, -87), 87)));
}

}  // namespace
}  // namespace moe_core::cpu
