// Gathers the columns of a gated delta layer's input projection, and computes its decay and beta.
// `columns` lists the channels, then b and a of each head. One thread per element.
#pragma once

#include "common/activation.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct UnpackDeltaInputs {
  static constexpr int kWidth = Config::kWidth, kHeads = Config::kHeads;
  static constexpr int kChannels = kWidth - 2 * kHeads;
  static constexpr int kBlocksPerToken = ceil_div(kWidth, Config::kThreads);

  const typename Config::X* x;
  const int32* columns;
  const typename Config::Rate* log_rates;
  const typename Config::Bias* bias;
  typename Config::X* channels;
  float *decay, *beta;

  void run() const {
    const int64 token = blockIdx.x / kBlocksPerToken;
    const int index = blockIdx.x % kBlocksPerToken * Config::kThreads + threadIdx.x;
    const int head = max(index - kChannels, 0) % kHeads;
    // Constants, which no kernel of a step writes.
    const int column = columns[min(index, kWidth - 1)];
    const float rate = expf(to_float(log_rates[head])), offset = to_float(bias[head]);
    pdl_wait();
    pdl_launch_dependents();

    const auto value = x[token * kWidth + column];
    if (index < kChannels) {
      channels[token * kChannels + index] = value;
    } else if (index < kChannels + kHeads) {
      beta[token * kHeads + head] = sigmoid(to_float(value));
    } else if (index < kWidth) {
      const float a = to_float(value) + offset;
      decay[token * kHeads + head] = expf(-rate * (fmaxf(a, 0) + log1pf(expf(-fabsf(a)))));
    }
  }
};
