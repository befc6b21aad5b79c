// Splits a token's mix into the coefficients pre [n], post [n] and comb [n][n] of its n streams.
#pragma once

#include "common/activation.cuh"
#include "common/arrays.cuh"
#include "common/row_vector.cuh"
#include "ptx/sync.cuh"

// `Config` has kStreams and the dtypes Scale and Base, which are None if there is no mix.
template <class Config>
struct Splitter {
  static constexpr int kStreams = Config::kStreams, kMixSize = kStreams * (kStreams + 2);

  const typename Config::Scale* scale;
  const typename Config::Base* base;
  int64 iterations;
  float64 eps;
  float *pre, *post, *comb;

  // Maps one element of the mix to its logit.
  struct Affine {
    float scale, base;

    float apply(float mix) const { return fmaf(mix, scale, base); }
  };

  Affine load_affine(int m) const {
    return {load_optional(scale, min(m / kStreams, 2), 0), load_optional(base, m, 0)};
  }

  float compute_pre(float logit) const { return sigmoid(logit) + float(eps); }

  // `m` must be less than 2 * kStreams.
  void store_pre_or_post(int64 token, int m, float logit) const {
    if (m < kStreams) {
      pre[token * kStreams + m] = compute_pre(logit);
    } else {
      post[token * kStreams + m - kStreams] = 2 * sigmoid(logit);
    }
  }

  template <bool ByRows>
  static void normalize_matrix(float (&c)[kStreams][kStreams], float epsilon) {
#pragma unroll
    for (int a = 0; a < kStreams; ++a) {
      float partials[2] = {epsilon, -0.0f};
#pragma unroll
      for (int b = 0; b < kStreams; ++b) partials[b % 2] += ByRows ? c[a][b] : c[b][a];
      const float inverse_sum = rcp_approx_ftz(partials[0] + partials[1]);
#pragma unroll
      for (int b = 0; b < kStreams; ++b) (ByRows ? c[a][b] : c[b][a]) *= inverse_sum;
    }
  }

  // A softmax followed by Sinkhorn iterations. They form one dependency chain, which shuffles would
  // lengthen, so one thread holds the whole matrix.
  template <class GetLogit>
  void store_comb(int64 token, GetLogit get_logit) const {
    const float epsilon = eps;
    float c[kStreams][kStreams];
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      float row_max = c[i][0] = get_logit((2 + i) * kStreams);
#pragma unroll
      for (int j = 1; j < kStreams; ++j) {
        row_max = fmaxf(row_max, c[i][j] = get_logit((2 + i) * kStreams + j));
      }
#pragma unroll
      for (float& value : c[i]) value = __expf(value - row_max);
    }
    normalize_matrix<true>(c, 0);
#pragma unroll
    for (int i = 0; i < kStreams * kStreams; ++i) c[i / kStreams][i % kStreams] += epsilon;
    normalize_matrix<false>(c, epsilon);
#pragma unroll 1
    for (int remaining = iterations - 1; remaining > 0; --remaining) {
      normalize_matrix<true>(c, epsilon);
      normalize_matrix<false>(c, epsilon);
    }
#pragma unroll
    for (int i = 0; i < kStreams; ++i) store_vector<kStreams>(comb, token * kStreams + i, 0, c[i]);
  }
};

// One thread per token.
template <class Config>
struct HyperSplit {
  static constexpr int kMixSize = Splitter<Config>::kMixSize;

  const typename Config::Mix* mix;
  int64 count;
  Splitter<Config> splitter;

  void run() const {
    const int64 token = int64(blockIdx.x) * Config::kThreads + threadIdx.x;
    pdl_wait();
    pdl_launch_dependents();
    if (token >= count) return;
    float logits[kMixSize];
#pragma unroll
    for (int m = 0; m < kMixSize; ++m) {
      logits[m] = splitter.load_affine(m).apply(to_float(mix[token * kMixSize + m]));
    }
#pragma unroll
    for (int m = 0; m < 2 * Config::kStreams; ++m) splitter.store_pre_or_post(token, m, logits[m]);
    splitter.store_comb(token, [&](int m) { return logits[m]; });
  }
};

// Computes pre from a mix of shape [tokens][n], with one thread per element.
template <class Config>
struct HyperHeadWeights {
  const typename Config::Mix* mix;
  int64 count;
  Splitter<Config> splitter;

  void run() const {
    const int64 i = int64(blockIdx.x) * Config::kThreads + threadIdx.x;
    pdl_wait();
    pdl_launch_dependents();
    if (i >= count) return;
    splitter.pre[i] =
        splitter.compute_pre(splitter.load_affine(i % Config::kStreams).apply(to_float(mix[i])));
  }
};
