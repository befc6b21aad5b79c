// The gated RMSNorm of the recurrence's output: y = rms_norm(output) * weight * silu(z).
#pragma once

#include "common/activation.cuh"
#include "common/arrays.cuh"
#include "common/warp.cuh"
#include "delta/slot_indexer.cuh"
#include "ptx/sync.cuh"

// One warp handles one head of one token. If `Config::Z` is None, it stores the output unchanged.
template <class Config>
struct GatedNorm {
  using Z = typename Config::Z;
  static constexpr int kValueDim = Config::kValueDim, kPerLane = ceil_div(kValueDim, kWarpSize);

  Strided<const Z, 4> z;
  const typename Config::NormWeight* weight;
  float64 eps;
  typename Config::Y* y;

  static int get_column(int i) { return i * kWarpSize + get_lane_index(); }

  struct Gates {
    float z[kPerLane], weight[kPerLane];
  };

  void prefetch_gates(int64 sequence, int64 token, int head) const {
    if (8 * get_lane_index() >= kValueDim) return;
    prefetch_l2(&z(sequence, token, head, 8 * get_lane_index()));
    prefetch_l2(weight + 8 * get_lane_index());
  }

  Gates load_gates(int64 sequence, int64 token, int head) const {
    Gates gates = {};
    if constexpr (is_present_v<Z>) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (get_column(i) >= kValueDim) continue;
        gates.z[i] = to_float(z(sequence, token, head, get_column(i)));
        gates.weight[i] = to_float(weight[get_column(i)]);
      }
    }
    return gates;
  }

  // Stores columns [begin, end). With gates, that range must be the whole head.
  template <class GetOutput>
  void store_row(int64 row, const Gates& gates, int begin, int end, GetOutput get_output) const {
    float values[kPerLane], squares = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      values[i] = get_column(i) >= begin && get_column(i) < end ? get_output(get_column(i)) : 0;
      squares = fmaf(values[i], values[i], squares);
    }
    if constexpr (is_present_v<Z>) {
      const float inverse_rms =
          rsqrtf(fmaf(warp_reduce_sum(squares), 1.0f / kValueDim, float(eps)));
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        values[i] = values[i] * inverse_rms * gates.weight[i] * (gates.z[i] * sigmoid(gates.z[i]));
      }
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (get_column(i) < begin || get_column(i) >= end) continue;
      y[row * kValueDim + get_column(i)] = from_float<typename Config::Y>(values[i]);
    }
  }

  void store_zeros(int64 row, int begin, int end) const {
    for (int i = begin + get_lane_index(); i < end; i += kWarpSize) y[row * kValueDim + i] = {};
  }
};

// The norm as a separate kernel, for heads that `DeltaRecurrence` splits across blocks. A block is
// one warp.
template <class Config>
struct DeltaGatedNorm {
  static constexpr int kHeads = Config::kHeads, kValueDim = Config::kValueDim;

  const float* outputs;
  SlotIndexer<Config> indexer;
  GatedNorm<Config> norm;

  void run() const {
    const int64 row = blockIdx.x;
    const uint32 head = blockIdx.x % kHeads, token_count = indexer.token_count;
    const uint32 token = blockIdx.x / kHeads % token_count;
    const uint32 sequence = blockIdx.x / kHeads / token_count;
    norm.prefetch_gates(sequence, token, head);
    pdl_wait();
    pdl_launch_dependents();
    if (indexer.get_source(sequence) < 0) return norm.store_zeros(row, 0, kValueDim);
    const auto gates = norm.load_gates(sequence, token, head);
    norm.store_row(row, gates, 0, kValueDim, [&](int i) { return outputs[row * kValueDim + i]; });
  }
};
