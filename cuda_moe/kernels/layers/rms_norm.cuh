// RMSNorm of one row per thread block, as a function and as a kernel.
#pragma once

#include "common/row_vector.cuh"
#include "common/warp.cuh"
#include "ptx/sync.cuh"

// By the time a layer runs again, the weights of the others have evicted its own from L2.
template <int Width, class Weight>
inline void prefetch_norm_weight(const Weight* weight) {
  constexpr int kSectorLength = 32 / sizeof(Weight);
  if (blockIdx.x > 0) return;
  for (int i = threadIdx.x * kSectorLength; i < Width; i += blockDim.x * kSectorLength) {
    prefetch_l2(weight + i);
  }
}

// Collective over a block of `Threads` threads. Calls `store(column, values)` for each vector.
template <int Width, int Threads, class X, class Weight, class Store>
inline void normalize_row(const X* x, const Weight* weight, float eps, Store store) {
  constexpr int kCount = kElementsPerThread, kStep = Threads * kCount;
  constexpr int kVectors = const_min(4, ceil_div(Width, kStep)), kPass = kVectors * kStep;
  RowVector<X, kCount, Width> values[kVectors];
  RowVector<Weight, kCount, Width> weights[kVectors];
  const auto load_pass = [&](int first) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      values[i].load(x, first + i * kStep + threadIdx.x * kCount);
      weights[i].load(weight, first + i * kStep + threadIdx.x * kCount);
    }
  };
  // Backwards, so that the first pass stays in registers. Most rows have no other.
  float sum = 0;
  for (int first = (Width - 1) / kPass * kPass; first >= 0; first -= kPass) {
    load_pass(first);
#pragma unroll
    for (int i = 0; i < kVectors * kCount; ++i) {
      sum += values[i / kCount][i % kCount] * values[i / kCount][i % kCount];
    }
  }
  const float inverse_rms = rsqrtf(block_reduce_sum<Threads>(sum) / Width + eps);
  for (int first = 0; first < Width; first += kPass) {
    if (first > 0) load_pass(first);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float result[kCount];
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        result[j] = values[i][j] * inverse_rms * (is_present_v<Weight> ? weights[i][j] : 1);
      }
      store(first + i * kStep + threadIdx.x * kCount, result);
    }
  }
}

template <class Config>
struct RmsNorm {
  static constexpr int kWidth = Config::kWidth;

  const typename Config::X* x;
  const typename Config::Weight* weight;
  float64 eps;
  typename Config::X* out;

  void run() const {
    prefetch_norm_weight<kWidth>(weight);
    pdl_wait();
    pdl_launch_dependents();
    normalize_row<kWidth, Config::kThreads>(x + int64(blockIdx.x) * kWidth, weight, eps,
                                            [&](int column, const auto& values) {
                                              store_vector<kWidth>(out, blockIdx.x, column, values);
                                            });
  }
};
