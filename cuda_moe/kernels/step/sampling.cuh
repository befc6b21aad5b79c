// The state and helpers that both sampling kernels use. `cuda_moe/step.py` defines the result.
//
// A sample is the token with the largest logit + temperature * Gumbel noise. The noise is a hash of
// the seed, row, position and token, and every sum is an integer or has a fixed order. A seed thus
// always gives the same tokens.
#pragma once

#include "common/types.cuh"
#include "common/warp.cuh"
#include "ptx/sync.cuh"

constexpr uint8 kSeenFlag = 1, kStopFlag = 2;

struct SamplingSettings {
  float64 temperature, top_k, top_p, min_p, repetition_penalty, seed;

  // Whether the candidates depend on the whole row.
  bool has_filter() const { return temperature > 0 && (top_k > 0 || top_p < 1 || min_p > 0); }
  float get_inverse_temperature() const { return 1 / fmaxf(temperature, 1e-30f); }
};

// A score and its token in one integer, whose maximum is the best score with the lowest token.
// Flipping the bits of negative floats, and the sign of the others, makes them sort as integers.
using Candidate = uint64;

inline Candidate pack_candidate(float score, int token) {
  const uint32 bits = __float_as_uint(score + 0.0f);  // The sum turns -0 into 0.
  return uint64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~uint32(token);
}

inline int get_token(Candidate candidate) { return ~uint32(candidate); }

inline float get_score(Candidate candidate) {
  const uint32 bits = candidate >> 32;
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

// Summarizes consecutive logits. `mass` sums their probabilities relative to that of `best`.
struct alignas(16) Chunk {
  Candidate best;
  float mass;
};

class GumbelNoise {
  uint64 stream;
  float temperature;

  // SplitMix64.
  static uint64 mix_bits(uint64 state, uint64 counter) {
    uint64 z = state + counter * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

 public:
  GumbelNoise(const SamplingSettings& settings, int row, int position)
      : stream(mix_bits(uint64(settings.seed), uint64(row) << 32 | position)),
        temperature(settings.temperature) {}

  // The noise is large where `uniform` is near zero, which is where floats are most precise.
  float perturb_logit(float logit, int token) const {
    const float uniform = (uint32(mix_bits(stream, token) >> 32) + 0.5f) * 0x1p-32f;
    return logit - temperature * logf(-log1pf(-fminf(uniform, 1 - 0x1p-24f)));
  }
};

struct SamplingBatch {
  float* logits;  // After the penalty.
  uint8* flags;
  const SamplingSettings* settings;
  int32* positions;
  Chunk* chunks;
};
