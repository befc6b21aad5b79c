// The operands, masking and output of an attention call, which the decode and prefill kernels
// share.
#pragma once

#include "common/activation.cuh"
#include "common/arrays.cuh"

constexpr float kLog2E = 1.44269504f;
// The running maximum starts finite, so that subtracting it from a masked score gives no NaN.
constexpr float kLowestFloat = -0x1.fffffep127f;

template <class T, int Count>
struct alignas(Count * sizeof(T)) Vector {
  T elements[Count];
};

// Stops the compiler from sinking the computation of `value` to its use, which may follow a wait.
inline float compute_here(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

template <class T>
inline T* compute_here(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// The address of a head's first element is `&heads(sequence, head, token)`.
template <class T>
using Heads = Strided<T, 3>;

template <class Config>
struct AttentionProblem {
  using T = typename Config::T;
  using Mask = typename Config::Mask;
  using Position = typename Config::Position;
  using Pair = Vector<T, 2>;

  Heads<const T> q;
  Heads<T> keys, values;
  Heads<const T> gate;
  Heads<T> out;
  Strided<const Mask, 4> mask;
  const typename Config::Sink* sinks;
  const Position* positions;
  int64 default_position, length, capacity, window;
  float64 scale;

  // The position of a sequence's first query. The load is volatile, so one before `pdl_wait` leaves
  // no stale line in L1. Clamping keeps sums in 32 bits, and out-of-range values out of range.
  int load_position(int64 sequence) const {
    if constexpr (is_present_v<Position>) {
      const Position position = static_cast<const volatile Position*>(positions)[sequence];
      return position > 0 ? min(uint64(position), 1ull << 30) : max(int64(position), -(1ll << 30));
    }
    return default_position;
  }

  // With kFoldsScale, the softmax applies the scale, and its maxima are in base-2 units.
  static float exponentiate(float difference) {
    return exp2_approx_ftz(Config::kFoldsScale ? difference : difference * kLog2E);
  }

  // Without kFoldsScale, `score` must already be scaled.
  float mask_score(float score, bool is_visible, int64 sequence, int head, int token,
                   int key) const {
    if constexpr (is_same_v<Mask, bool>) {
      is_visible = is_visible && mask(sequence, head, token, key);
    } else if constexpr (is_present_v<Mask>) {
      if (is_visible) score += to_float(mask(sequence, head, token, key));
    }
    return is_visible ? score : -get_infinity();
  }

  float load_sink(int head) const { return load_optional(sinks, head, -get_infinity()); }

  // The factor that turns a query's weighted sum of values into its output.
  float get_normalizer(float maximum, float sum, float sink, int position) const {
    if constexpr (is_present_v<typename Config::Sink>) {
      if (sum != 0) sum += exponentiate((Config::kFoldsScale ? sink * kLog2E : sink) - maximum);
    }
    if (position >= int(capacity)) return __int_as_float(0x7fffffff);
    return sum == 0 ? 0 : rcp_approx_ftz(sum);
  }

  Pair load_gate(int64 sequence, int head, int token, int column) const {
    if (!Config::kHasGate) return {};
    return *reinterpret_cast<const Pair*>(&gate(sequence, head, token) + column);
  }

  // A zero `normalizer` gives zeros even if a padding token's gate is NaN.
  static void store_output(T* address, float first, float second, float normalizer, Pair gates) {
    Pair result;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float value = (i ? second : first) * normalizer;
      if (Config::kHasGate && normalizer != 0) value *= sigmoid(to_float(gates.elements[i]));
      result.elements[i] = from_float<T>(value);
    }
    *reinterpret_cast<Pair*>(address) = result;
  }

  static float get_infinity() { return __int_as_float(0x7f800000); }
};
