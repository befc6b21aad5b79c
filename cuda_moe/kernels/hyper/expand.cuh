// Expands a layer's output into the residual streams.
#pragma once

#include "hyper/expansion.cuh"
#include "ptx/sync.cuh"

// If `Config::GemmOutput` is present, it also stores `out` rounded to that dtype.
template <class Config>
struct HyperExpand {
  static constexpr int kWidth = Config::kWidth, kStreams = Config::kStreams;

  Expansion<Config> expansion;
  typename Config::GemmOutput* gemm_output;

  void run() const {
    constexpr int kBlocksPerToken = ceil_div(kWidth, Config::kThreads * kElementsPerThread);
    const int64 token = blockIdx.x / kBlocksPerToken;
    const int column =
        (blockIdx.x % kBlocksPerToken * Config::kThreads + threadIdx.x) * kElementsPerThread;
    if (Config::kPrefetchesInputs) expansion.prefetch_inputs(token, column);
    pdl_wait();
    pdl_launch_dependents();
    typename Expansion<Config>::template Inputs<kElementsPerThread> inputs;
    inputs.load(expansion, token, column);
    typename Expansion<Config>::Coefficients coefficients[kStreams];
#pragma unroll
    for (int j = 0; j < kStreams; ++j) coefficients[j] = expansion.load_coefficients(token, j);
    scheduling_barrier();
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      inputs.compute_stream(coefficients[j])
          .store(expansion.expanded + expansion.get_row_offset(token, j), column);
    }
    if constexpr (is_present_v<typename Config::GemmOutput>) {
      float values[kElementsPerThread];
#pragma unroll
      for (int c = 0; c < kElementsPerThread; ++c) values[c] = inputs.out[c];
      store_vector<kWidth>(gemm_output, token, column, values);
    }
  }
};
