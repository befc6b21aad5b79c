// Collapses a token's streams into their weighted sum and its RMSNorm, and optionally splits a mix.
//
// A block handles one token. If there is a mix, the last warp splits it while the worker warps
// collapse. If `Config::kSlices` is nonzero, `mix` holds that many unnormalized split-K partials.
#pragma once

#include "common/warp.cuh"
#include "hyper/split.cuh"
#include "ptx/mma.cuh"

template <class Config>
struct HyperEnter {
  using Stream = typename Config::Stream;
  using NormWeight = typename Config::NormWeight;
  static constexpr bool kHasMix = is_present_v<typename Config::Mix>;
  static constexpr int kStreams = Config::kStreams, kWidth = Config::kWidth;
  static constexpr int kThreads = Config::kThreads, kSlices = Config::kSlices;
  static constexpr int kMixSize = Splitter<Config>::kMixSize;
  static constexpr int kMixIterations = ceil_div(kMixSize, kWarpSize);
  static constexpr int kWorkerThreads = kThreads - kHasMix * kWarpSize;
  static constexpr int kWorkerWarps = kWorkerThreads / kWarpSize;
  static constexpr int kIterations = ceil_div(kWidth, (kWorkerThreads * kElementsPerThread));
  // The inputs of this many iterations stay in registers. Each pass reloads the others.
  static constexpr int kCached = const_min(kIterations, Config::kMaxCachedIterations);

  const Stream* streams;
  const typename Config::Mix* mix;
  const typename Config::Weights* weights;
  const NormWeight* norm_weight;
  float64 norm_eps;
  Stream *y, *normed;
  Splitter<Config> splitter;

  struct Inputs {
    RowVector<Stream, kElementsPerThread, kWidth> streams[kStreams];
    RowVector<NormWeight, kElementsPerThread, kWidth> norm_weight;

    void sum_streams(const float (&weights)[kStreams], float (&values)[kElementsPerThread]) const {
#pragma unroll
      for (int c = 0; c < kElementsPerThread; ++c) {
        values[c] = __fmul_rn(weights[0], streams[0][c]);
#pragma unroll
        for (int i = 1; i < kStreams; ++i) values[c] = fmaf(weights[i], streams[i][c], values[c]);
      }
    }
  };

  static int get_column(int iteration) {
    return (iteration * kWorkerThreads + threadIdx.x) * kElementsPerThread;
  }

  Inputs load_inputs(int64 token, int iteration) const {
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      inputs.streams[i].load(streams + (token * kStreams + i) * kWidth, get_column(iteration));
    }
    inputs.norm_weight.load(norm_weight, get_column(iteration));
    return inputs;
  }

  template <class Visitor>
  void for_each_vector(const Inputs (&cached)[kCached], int64 token, Visitor visit) const {
#pragma unroll
    for (int i = 0; i < kCached; ++i) visit(cached[i], get_column(i));
    for (int i = kCached; i < kIterations; ++i) visit(load_inputs(token, i), get_column(i));
  }

  // Each worker warp's partial sums of the mix and, in the last row, of the squared streams.
  using WarpPartials = float[kMixSize + 1][kWorkerWarps];

  void store_partials(const Inputs (&cached)[kCached], int64 token, WarpPartials& partials) const {
    constexpr int kPaddedMixSize = ceil_div(kMixSize, kMmaColumns) * kMmaColumns;
    constexpr int kLoadsInFlight = const_min(32, ceil_div(kSlices, kWorkerWarps));
#pragma unroll
    for (int iteration = 0; iteration < kMixIterations; ++iteration) {
      const int m = min(iteration * kWarpSize + get_lane_index(), kMixSize - 1);
      float sum = 0;
      for (int first = 0; first < kSlices; first += kLoadsInFlight * kWorkerWarps) {
        float values[kLoadsInFlight];
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          const int slice = first + i * kWorkerWarps + get_warp_index();
          values[i] = slice < kSlices ? mix[(token * kSlices + slice) * kPaddedMixSize + m] : 0;
        }
        scheduling_barrier();
        sum += sum_in_order(values);
      }
      if (iteration * kWarpSize + get_lane_index() < kMixSize) partials[m][get_warp_index()] = sum;
    }
    float squares[kStreams] = {};
    for_each_vector(cached, token, [&](const Inputs& inputs, int) {
#pragma unroll
      for (int i = 0; i < kStreams * kElementsPerThread; ++i) {
        const float value = inputs.streams[i % kStreams][i / kStreams];
        squares[i % kStreams] = fmaf(value, value, squares[i % kStreams]);
      }
    });
    const float sum = warp_reduce_sum(sum_in_order(squares));
    if (get_lane_index() == 0) partials[kMixSize][get_warp_index()] = sum;
  }

  // Named barriers, because the two warp roles synchronize from different code paths.
  enum { kPartialsReady = 1, kLogitsReady, kSquaresReady };

  void split_mix(int64 token, const WarpPartials& partials, float (&logits)[kMixSize]) const {
    typename Splitter<Config>::Affine affines[kMixIterations];
#pragma unroll
    for (int i = 0; i < kMixIterations; ++i) {
      affines[i] = splitter.load_affine(min(i * kWarpSize + get_lane_index(), kMixSize - 1));
    }
    if constexpr (kSlices > 0) named_barrier_sync<kThreads>(kPartialsReady);
#pragma unroll
    for (int i = 0; i < kMixIterations; ++i) {
      const int m = i * kWarpSize + get_lane_index();
      if (m >= kMixSize) break;
      if constexpr (kSlices > 0) {
        const float mean = sum_in_order(partials[kMixSize]) * (1.0f / (kStreams * kWidth));
        logits[m] = affines[i].apply(sum_in_order(partials[m]) * rsqrtf(mean + float(norm_eps)));
      } else {
        logits[m] = affines[i].apply(to_float(mix[token * kMixSize + m]));
      }
    }
    __syncwarp();
    named_barrier_sync<kThreads>(kLogitsReady);
    if (get_lane_index() == 0) splitter.store_comb(token, [&](int m) { return logits[m]; });
  }

  void collapse_streams(int64 token, WarpPartials& partials,
                        const float (&logits)[kMixSize]) const {
    Inputs cached[kCached];
#pragma unroll
    for (int i = 0; i < kCached; ++i) cached[i] = load_inputs(token, i);
    if constexpr (kSlices > 0) {
      store_partials(cached, token, partials);
      named_barrier_sync<kThreads>(kPartialsReady);
#pragma unroll
      for (int i = 0; i < kCached * kStreams; ++i) {
        cached[i / kStreams].streams[i % kStreams].force_rematerialization();
      }
    }
    if constexpr (kHasMix) {
      named_barrier_sync<kThreads>(kLogitsReady);
      if (threadIdx.x < 2 * kStreams) {
        splitter.store_pre_or_post(token, threadIdx.x, logits[threadIdx.x]);
      }
    }
    float stream_weights[kStreams], values[kElementsPerThread], squares = 0;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      stream_weights[i] = load_optional(weights, token * kStreams + i,
                                        kHasMix ? splitter.compute_pre(logits[i]) : 0);
    }
    for_each_vector(cached, token, [&](const Inputs& inputs, int column) {
      inputs.sum_streams(stream_weights, values);
      if (y) store_vector<kWidth>(y, token, column, values);
#pragma unroll
      for (float value : values) squares = fmaf(value, value, squares);
    });
    if constexpr (is_present_v<NormWeight>) {
      __shared__ float warp_squares[kWorkerWarps];
      squares = warp_reduce_sum(squares);
      if (get_lane_index() == 0) warp_squares[get_warp_index()] = squares;
      named_barrier_sync<kWorkerThreads>(kSquaresReady);
      const float inverse_rms =
          rsqrtf(sum_in_order(warp_squares) * (1.0f / kWidth) + float(norm_eps));
      for_each_vector(cached, token, [&](const Inputs& inputs, int column) {
        inputs.sum_streams(stream_weights, values);
#pragma unroll
        for (int c = 0; c < kElementsPerThread; ++c) {
          values[c] = values[c] * inverse_rms * inputs.norm_weight[c];
        }
        store_vector<kWidth>(normed, token, column, values);
      });
    }
  }

  void run() const {
    __shared__ WarpPartials partials;
    __shared__ float logits[kMixSize];
    // In reverse order, because the previous kernel's last tokens are still in L2.
    const int64 token = gridDim.x - 1 - blockIdx.x;
    if (blockIdx.x == 0) {
#pragma unroll
      for (int i = 0; i < kCached; ++i) prefetch_l2(norm_weight + min(get_column(i), kWidth - 1));
      prefetch_l2(splitter.scale);
      prefetch_l2(splitter.base + min(int(threadIdx.x), kMixSize - 1));
    }
    pdl_wait();
    pdl_launch_dependents();
    if (threadIdx.x < kWorkerThreads) {
      collapse_streams(token, partials, logits);
    } else if constexpr (kHasMix) {
      split_mix(token, partials, logits);
    }
  }
};
