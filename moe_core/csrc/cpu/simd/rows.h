// The kernels that read no weight matrix.
#pragma once

#include "cpu/simd/conversions.h"
#include "cpu/simd/elementary.h"

namespace moe_core::cpu {
namespace {

constexpr float kInfinity = __builtin_inff();

MOE_INLINE inline float reduce_sum(F32 a) { return reduce_sum4(a, a, a, a)[0]; }

MOE_INLINE inline F32 silu(F32 z) { return z * sigmoid(z); }

// e^z for z <= 0, or NaN.
MOE_INLINE inline F32 exp_nonpositive(F32 z) {
  return z >= -87 ? exp_bounded(z) : z < -87 ? F32{} : z;
}

// With e = e^-|z|, softplus is max(z, 0) + e * ratio, where ratio = ln(1 + e) / e comes from the
// series of 2 atanh(e / (2 + e)). Taking the root of e first keeps it from underflowing.
MOE_INLINE inline F32 sqrt_softplus(F32 z) {
  const F32 root = exp_nonpositive(0.5f * (z > 0 ? -z : z)), e = root * root, s = e / (2 + e);
  F32 series{};
  for (int odd = 15; odd > 0; odd -= 2) series = fma(series, s * s, splat(1.0f / odd));
  const F32 ratio = 2 * series / (2 + e), square = z > 0 ? fma(e, ratio, z) : ratio;
  return (z > 0 ? splat(1) : root) *
         make_vector<float>([&](int i) { return __builtin_sqrtf(square[i]); });
}

void load_row(FloatPointer source, int count, float* row) {
  for (int i = 0; i < count; i += kLanes) store(row + i, load_floats(source, i, count));
}

void add_scaled(FloatPointer source, float factor, int count, float* sum) {
  for (int i = 0; i < count; i += kLanes) {
    store(sum + i, fma(load_floats(source, i, count), splat(factor), load<F32>(sum + i)));
  }
}

float dot(FloatPointer a, FloatPointer b, int count) {
  F32 sum{};
  for (int i = 0; i < count; i += kLanes)
    sum = fma(load_floats(a, i, count), load_floats(b, i, count), sum);
  return reduce_sum(sum);
}

void store_row(const float* source, int count, ScalarType type, char* destination) {
  dispatch_float_type(type, [&](auto tag) {
    const FloatPointer floats{reinterpret_cast<const char*>(source)};
    for (int i = 0; i < count; i += kLanes) {
      store_as<tag>(destination + i * get_byte_size(tag), load_floats(floats, i, count), count - i);
    }
  });
}

void softmax(FloatPointer logits, int count, float* scores) {
  load_row(logits, count, scores);
  for (int i = count; i % kLanes; ++i) scores[i] = -kInfinity;
  F32 max_logits = splat(-kInfinity), sums{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 z = load<F32>(scores + i);
    max_logits = z > max_logits ? z : max_logits;
  }
  float max_logit = -kInfinity;
  for (int i = 0; i < kLanes; ++i)
    max_logit = max_logits[i] > max_logit ? max_logits[i] : max_logit;
  for (int i = 0; i < count; i += kLanes) {
    const F32 e = exp_nonpositive(load<F32>(scores + i) - max_logit);
    store(scores + i, e);
    sums += e;
  }
  const float factor = 1 / reduce_sum(sums);
  for (int i = 0; i < count; i += kLanes) store(scores + i, load<F32>(scores + i) * factor);
}

void compute_scores(Scoring scoring, FloatPointer logits, int count, float* scores) {
  if (scoring == Scoring::Softmax) return softmax(logits, count, scores);
  for (int i = 0; i < count; i += kLanes) {
    const F32 z = load_floats(logits, i, count);
    store(scores + i, scoring == Scoring::Sigmoid ? sigmoid(z) : sqrt_softplus(z));
  }
}

void scale_row(float* row, int count, float factor, FloatPointer norm_weight, FloatPointer gate) {
  for (int i = 0; i < count; i += kLanes) {
    F32 a = load<F32>(row + i) * factor;
    if (norm_weight.data) a *= load_floats(norm_weight, i, count);
    if (gate.data) a *= silu(load_floats(gate, i, count));
    store(row + i, a);
  }
}

void convolve_row(const float* const* inputs, const float* const* weights, int tap_count, int count,
                  float* row) {
  for (int i = 0; i < count; i += kLanes) {
    F32 sum{};
    for (int t = 0; t < tap_count; ++t)
      sum = fma(load<F32>(inputs[t] + i), load<F32>(weights[t] + i), sum);
    store(row + i, silu(sum));
  }
}

// Processes four rows per iteration, with row indices clamped to value_dim - 1.
template <ScalarType Type>
void update_state_as(const DeltaStep step, float* row) {
  constexpr int kBytes = get_byte_size(Type);
  for (int first = 0; first < step.value_dim; first += 4) {
    int rows[4];
    static_for<4>([&](auto r) MOE_INLINE {
      rows[r] = first + r < step.value_dim ? first + r : step.value_dim - 1;
    });
    const auto offset = [&](int r, int i)
                            MOE_INLINE { return (rows[r] * step.key_dim + i) * kBytes; };
    const auto state = [&](int r, int i) MOE_INLINE {
      return load_as_fp32<Type>(step.state.data + offset(r, i), step.key_dim - i);
    };
    F32 sums[4] = {}, updates[4];
    for (int i = 0; i < step.key_dim; i += kLanes) {
      const F32 k = load<F32>(step.k + i);
      static_for<4>([&](auto r) MOE_INLINE { sums[r] = fma(state(r, i), k, sums[r]); });
    }
    const auto state_dot_k = reduce_sum4(sums[0], sums[1], sums[2], sums[3]);
    static_for<4>([&](auto r) MOE_INLINE {
      updates[r] = splat(step.beta * (step.v[rows[r]] - step.decay * state_dot_k[r()]));
      sums[r] = F32{};
    });
    for (int i = 0; i < step.key_dim; i += kLanes) {
      const F32 k = load<F32>(step.k + i), q = load<F32>(step.q + i);
      // Clamped rows repeat, so an update in place must read all four before it writes one.
      const F32 previous[] = {state(0, i), state(1, i), state(2, i), state(3, i)};
      static_for<4>([&](auto r) MOE_INLINE {
        const F32 next = fma(k, updates[r], previous[r] * step.decay);
        store_as<Type>(step.next_state + offset(r, i), next, step.key_dim - i);
        sums[r] = fma(next, q, sums[r]);
      });
    }
    store(row + first, reduce_sum4(sums[0], sums[1], sums[2], sums[3]));
  }
}

void update_state(const DeltaStep& step, float* row) {
  dispatch_float_type(step.state.type, [&](auto type) { update_state_as<type>(step, row); });
}

// Unrolled by four vectors to hide the latency of the FMA dependency chains.
void combine_rows(const LinearCombination& combination, int count, ScalarType type,
                  char* destination) {
  dispatch_float_type(type, [&](auto tag) {
    for (int first = 0; first < count; first += 4 * kLanes) {
      F32 values[LinearCombination::kMaxInputs][4];
      for (int s = 0; s < combination.input_count; ++s) {
        static_for<4>([&](auto v) MOE_INLINE {
          values[s][v] = load_floats(combination.rows[s], first + v * kLanes, count);
        });
      }
      for (ptrdiff_t r = 0; r < combination.output_count; ++r) {
        F32 sums[4] = {};
        for (int s = 0; s < combination.input_count; ++s) {
          const F32 factor = splat(combination.factors[s][r]);
          static_for<4>([&](auto v) MOE_INLINE { sums[v] = fma(values[s][v], factor, sums[v]); });
        }
        static_for<4>([&](auto v) MOE_INLINE {
          const int i = first + v * kLanes;
          store_as<tag>(destination + (r * count + i) * get_byte_size(tag), sums[v], count - i);
        });
      }
    }
  });
}

}  // namespace
}  // namespace moe_core::cpu
