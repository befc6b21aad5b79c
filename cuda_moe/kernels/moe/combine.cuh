// out = sum(scale * scores * (pair_outputs + bias[ids])) + sigmoid(dot(x, shared_gate)) *
// shared_output + residual. A token's pairs are added in top-k order.
#pragma once

#include "moe/routing.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct Combine {
  static constexpr int kWidth = Config::kWidth, kTopK = Config::kTopK;
  static constexpr int kThreads = Config::kThreads;

  typename Config::Routing routing;
  const typename Config::PairOutput* pair_outputs;
  const typename Config::Score* scores;
  const typename Config::Bias* bias;
  const typename Config::SharedOutput* shared_output;
  const typename Config::X* x;
  const typename Config::SharedGate* shared_gate;
  const typename Config::Residual* residual;
  typename Config::Out* out;
  float64 scale;

  template <CacheHint Hint, class T>
  static void add_row(float (&sums)[kElementsPerThread], const T* rows, int64 row, int column,
                      float weight, bool is_valid) {
    if constexpr (is_present_v<T>) {
      const auto values =
          load_vector<kElementsPerThread, kWidth, Hint>(rows, row, column, is_valid);
#pragma unroll
      for (int i = 0; i < kElementsPerThread; ++i) sums[i] += (is_valid ? weight : 0) * values[i];
    }
  }

  void run() const {
    constexpr int kBlocksPerToken = ceil_div(kWidth, kThreads * kElementsPerThread);
    const int token = blockIdx.x / kBlocksPerToken;
    const int column = (blockIdx.x % kBlocksPerToken * kThreads + threadIdx.x) * kElementsPerThread;
    float sums[kElementsPerThread] = {};
    // After a GEMM, ids and scores do not depend on the previous kernel.
    if (!Config::kFollowsGemm) pdl_wait();
    constexpr int kUnroll = const_max(1, const_min(kTopK, 10));
#pragma unroll 1
    for (int first = 0; first < const_max(kTopK, 1); first += kUnroll) {
      const int64 pair = int64(token) * kTopK + first;
      int slots[kUnroll];
      float weights[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        const bool is_in_bounds = first + i < kTopK;
        slots[i] = is_in_bounds ? routing.get_slot(pair + i) : -1;
        weights[i] = is_in_bounds ? load_optional(scores, pair + i, 1) * float(scale) : 0;
      }
      if (Config::kFollowsGemm) pdl_wait();
      pdl_launch_dependents();
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        add_row<CacheHint::streaming>(sums, pair_outputs, pair + i, column, weights[i],
                                      slots[i] >= 0);
        add_row<CacheHint::none>(sums, bias, slots[i], column, weights[i], slots[i] >= 0);
      }
    }
    add_row<CacheHint::streaming>(sums, shared_output, token, column,
                                  compute_shared_gate<kWidth, kThreads>(x, shared_gate, token),
                                  true);
    add_row<CacheHint::none>(sums, residual, token, column, 1, true);
    store_vector<kWidth>(out, token, column, sums);
  }
};
