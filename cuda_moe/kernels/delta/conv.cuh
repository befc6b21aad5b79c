// The causal depthwise convolution, with SiLU and the L2 norm of q and k. A thread handles one
// channel of one sequence, with its window in registers. A block handles one head of q or k, or one
// channel of v per thread.
//
// Every rounding is explicit, so that results are batch-invariant.
#pragma once

#include "common/activation.cuh"
#include "common/arrays.cuh"
#include "common/warp.cuh"
#include "delta/slot_indexer.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct DeltaConv {
  using Window = typename Config::Window;
  static constexpr int kThreads = Config::kThreads, kWarps = kThreads / kWarpSize;
  static constexpr int kChannels = Config::kChannels, kHeads = Config::kHeads;
  static constexpr int kTaps = Config::kTaps, kWindowLength = kTaps - 1, kTokensPerIteration = 4;
  static constexpr int kNormalizedChannels = kHeads * Config::kHeadSize;
  static constexpr int kBlocksPerSequence =
      kHeads + ceil_div(kChannels - kNormalizedChannels, kThreads);

  Strided<const typename Config::X, 3> x;
  Strided<const typename Config::Weight, 2> weight;
  Strided<const Window, 3> window;
  Strided<Window, 3> windows;
  SlotIndexer<Config> indexer;
  float* out;

  static void apply_l2_norm(float (&values)[kTokensPerIteration]) {
    __shared__ float squares[kTokensPerIteration][kWarps];
    __syncthreads();  // The previous call may still be reading `squares`.
#pragma unroll
    for (int t = 0; t < kTokensPerIteration; ++t) {
      const float sum = warp_reduce_sum(__fmul_rn(values[t], values[t]));
      if (get_lane_index() == 0) squares[t][get_warp_index()] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int t = 0; t < kTokensPerIteration; ++t) {
      values[t] *= rsqrtf(sum_in_order(squares[t]) + 1e-6f);
    }
  }

  void run() const {
    const int64 sequence = blockIdx.x / kBlocksPerSequence, token_count = indexer.token_count;
    const int block = blockIdx.x % kBlocksPerSequence;
    const bool is_head = block < kHeads;
    const int index = threadIdx.x + (is_head ? block * Config::kHeadSize
                                             : kNormalizedChannels + (block - kHeads) * kThreads);
    const bool is_active = is_head ? threadIdx.x < Config::kHeadSize : index < kChannels;
    const int channel = is_active ? index : 0;
    prefetch_l2(&weight(channel, 0));
    prefetch_l2(&x(sequence, 0, channel));
    if (const int64 predicted = indexer.predict_source(sequence); predicted >= 0) {
#pragma unroll
      for (int i = 0; i < kWindowLength; ++i) prefetch_l2(&window(predicted, i, channel));
    }
    pdl_wait();
    pdl_launch_dependents();

    const int64 source = indexer.get_source(sequence);
    float* outputs = out + sequence * token_count * kChannels + channel;
    if (source < 0) {
      for (int64 t = 0; is_active && t < token_count; ++t) outputs[t * kChannels] = 0;
      return;
    }
    float taps[kTaps] = {}, history[kWindowLength + kTokensPerIteration] = {};
    if (is_active) {
#pragma unroll
      for (int i = 0; i < kTaps; ++i) taps[i] = to_float(weight(channel, i));
#pragma unroll
      for (int i = 0; i < kWindowLength; ++i) history[i] = to_float(window(source, i, channel));
    }
    for (int64 first = 0; first < token_count; first += kTokensPerIteration) {
      float values[kTokensPerIteration];
#pragma unroll
      for (int t = 0; t < kTokensPerIteration; ++t) {
        history[kWindowLength + t] =
            to_float(x(sequence, min(first + t, token_count - 1), channel));
      }
#pragma unroll
      for (int t = 0; t < kTokensPerIteration; ++t) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kTaps; ++i) sum = fmaf(taps[i], history[t + i], sum);
        values[t] = is_active ? __fmul_rn(sum, sigmoid(sum)) : 0;
      }
      if (is_head) apply_l2_norm(values);
#pragma unroll
      for (int t = 0; t < kTokensPerIteration; ++t) {
        if (!is_active || first + t >= token_count) break;
        outputs[(first + t) * kChannels] = values[t];
        const int64 target = indexer.get_target(sequence, first + t, source);
        if (target < 0) continue;
#pragma unroll
        for (int i = 0; i < kWindowLength; ++i) {
          windows(target, i, channel) = from_float<Window>(history[t + 1 + i]);
        }
      }
#pragma unroll
      for (int i = 0; i < kWindowLength; ++i) history[i] = history[kTokensPerIteration + i];
    }
  }
};
