// Activation functions.
#pragma once

#include "ptx/arithmetic.cuh"

enum class ActivationKind { identity, silu, gelu, gelu_tanh, relu, relu2 };

// Flushing subnormals halves the instruction count, and changes only results below 2^-126.
inline float sigmoid(float z) { return rcp_approx_ftz(1 + exp2_approx_ftz(z * -1.44269504f)); }

// These propagate NaN, unlike fminf and fmaxf.
inline float clamp_max(float value, float bound) { return value > bound ? bound : value; }
inline float clamp_min(float value, float bound) { return value < bound ? bound : value; }

// `Activation` has kKind, kAlpha, kUpOffset and kLimit, where 0 disables clamping.
template <class Activation>
inline float apply_activation(float x) {
  if (Activation::kLimit > 0) x = clamp_max(x, Activation::kLimit);
  constexpr ActivationKind kKind = Activation::kKind;
  if constexpr (kKind == ActivationKind::silu) {
    return x * sigmoid(Activation::kAlpha * x);
  } else if constexpr (kKind == ActivationKind::gelu) {
    return x * normcdff(x);
  } else if constexpr (kKind == ActivationKind::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
  } else if constexpr (kKind == ActivationKind::relu) {
    return clamp_min(x, 0);
  } else if constexpr (kKind == ActivationKind::relu2) {
    return clamp_min(x, 0) * clamp_min(x, 0);
  } else {
    static_assert(kKind == ActivationKind::identity, "apply_activation has no formula for kKind");
    return x;
  }
}

template <class Activation>
inline float apply_activation(float gate, float up) {
  if (Activation::kLimit > 0) {
    up = clamp_min(clamp_max(up, Activation::kLimit), -Activation::kLimit);
  }
  return apply_activation<Activation>(gate) * (up + Activation::kUpOffset);
}
