// The gated delta rule, with the state in registers and the gated norm as its epilogue.
//
// Every rounding is explicit, and every summation order depends only on the head size. Results are
// thus bitwise independent of the batch, of the state's layout, and of how a head is split.
#pragma once

#include "delta/gated_norm.cuh"
#include "delta/state_array.cuh"

// A block handles a range of the values of one head of one sequence, or all of them if it applies
// the norm. Its first `Config::kStateThreads` threads hold the state, with `kLanes` lanes per 4
// values. Each token of an iteration has one warp that loads its inputs and stores its output.
template <class Config>
struct DeltaRecurrence {
  static constexpr int kTile = kStateTileSize, kLanes = Config::kLanesPerValue;
  static constexpr int kHeads = Config::kHeads, kWarps = Config::kThreads / kWarpSize;
  static constexpr int kTiles = ceil_div(Config::kKeyDim, (kLanes * kTile));
  static constexpr int kPaddedKeys = kTiles * kLanes * kTile;
  static constexpr int kBlockValues = Config::kStateThreads / kLanes * kTile;
  static constexpr int kBlocksPerHead = ceil_div(Config::kValueDim, kBlockValues);
  static constexpr int kTokensPerIteration = const_min(kWarps, 8);
  static_assert(kBlocksPerHead == 1 || !is_present_v<typename Config::Z>);

  Strided<const typename Config::Q, 4> q;
  Strided<const typename Config::K, 4> k;
  Strided<const typename Config::V, 4> v;
  Strided<const typename Config::Decay, 3> decay;
  Strided<const typename Config::Beta, 3> beta;
  StateArray<Config, typename Config::Initial> initial;
  StateArray<Config, typename Config::Snapshots> snapshots;
  SlotIndexer<Config> indexer;
  GatedNorm<Config> norm;

  struct alignas(16) TokenBuffer {
    float q[kPaddedKeys], k[kPaddedKeys], v[kBlockValues], y[kBlockValues], decay, beta;
    int64 target;
  };

  void stage_token(TokenBuffer& buffer, int64 sequence, int64 token, int head, int first_value,
                   int64 source) const {
    constexpr int kKeysPerLane = ceil_div(kPaddedKeys, kWarpSize);
    constexpr int kValuesPerLane = ceil_div(kBlockValues, kWarpSize);
    const int key_head = head / Config::kHeadsPerKeyHead;
    float queries[kKeysPerLane] = {}, keys[kKeysPerLane] = {}, values[kValuesPerLane] = {};
#pragma unroll
    for (int i = 0; i < kKeysPerLane; ++i) {
      const int key = i * kWarpSize + get_lane_index();
      if (key >= Config::kKeyDim) continue;
      queries[i] = to_float(q(sequence, token, key_head, key));
      keys[i] = to_float(k(sequence, token, key_head, key));
    }
#pragma unroll
    for (int i = 0; i < kValuesPerLane; ++i) {
      const int value = first_value + i * kWarpSize + get_lane_index();
      if (value < Config::kValueDim) values[i] = to_float(v(sequence, token, head, value));
    }
    const float gates[2] = {to_float(decay(sequence, token, head)),
                            to_float(beta(sequence, token, head))};
    const int64 target = indexer.get_target(sequence, token, source);
    scheduling_barrier();
#pragma unroll
    for (int i = 0; i < kKeysPerLane; ++i) {
      const int key = i * kWarpSize + get_lane_index();
      if (key < kPaddedKeys) buffer.q[key] = queries[i], buffer.k[key] = keys[i];
    }
#pragma unroll
    for (int i = 0; i < kValuesPerLane; ++i) {
      if (i * kWarpSize + get_lane_index() < kBlockValues) {
        buffer.v[i * kWarpSize + get_lane_index()] = values[i];
      }
    }
    if (get_lane_index() == 0) {
      buffer.decay = gates[0], buffer.beta = gates[1], buffer.target = target;
    }
  }

  // The distance between lanes that share values. Adjacent lanes take adjacent tiles in memory.
  static constexpr int kLaneStride = decltype(initial)::kIsKeyMajor ? 1 : kWarpSize / kLanes;
  static int get_key_offset() { return threadIdx.x / kLaneStride % kLanes * kTile; }
  static int get_value_offset() {
    return (threadIdx.x / (kLanes * kLaneStride) * kLaneStride + threadIdx.x % kLaneStride) * kTile;
  }

  // Calls `visit(element, r, vector[key])` for the state element at each value row r and key.
  template <class Visitor>
  static void for_each_element(StateTile (&state)[kTiles], const float (&vector)[kPaddedKeys],
                               Visitor visit) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float4 loaded =
          *reinterpret_cast<const float4*>(vector + tile * kLanes * kTile + get_key_offset());
      const float x[kTile] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < kTile * kTile; ++i) {
        visit(state[tile][i % kTile][i / kTile], i % kTile, x[i / kTile]);
      }
    }
  }

  // S = decay * S;  S += beta * (v - S k) k^T;  y = S q * kQueryScale.
  static void update_state(StateTile (&state)[kTiles], TokenBuffer& token) {
    const float decay = token.decay;
    float deltas[kTile] = {}, outputs[kTile] = {};
    for_each_element(state, token.k, [&](float& element, int r, float key) {
      element = __fmul_rn(element, decay);
      deltas[r] = fmaf(element, key, deltas[r]);
    });
#pragma unroll
    for (int r = 0; r < kTile; ++r) {
      deltas[r] = __fmul_rn(token.beta, token.v[get_value_offset() + r] -
                                            warp_reduce_sum<kLanes, kLaneStride>(deltas[r]));
    }
    for_each_element(state, token.k, [&](float& element, int r, float key) {
      element = fmaf(deltas[r], key, element);
    });
    for_each_element(state, token.q, [&](float& element, int r, float query) {
      outputs[r] = fmaf(element, query, outputs[r]);
      element = to_float(from_float<typename Config::State>(element));
    });
#pragma unroll
    for (int r = 0; r < kTile; ++r) {
      outputs[r] = warp_reduce_sum<kLanes, kLaneStride>(outputs[r]) * Config::kQueryScale;
    }
    if (get_key_offset() > 0) return;
    *reinterpret_cast<float4*>(token.y + get_value_offset()) = {outputs[0], outputs[1], outputs[2],
                                                                outputs[3]};
  }

  void run() const {
    const int64 sequence = blockIdx.x / kBlocksPerHead / kHeads, token_count = indexer.token_count;
    const int head = blockIdx.x / kBlocksPerHead % kHeads;
    const int first_value = blockIdx.x % kBlocksPerHead * kBlockValues;
    const int value = first_value + get_value_offset();
    const int end_value = min(first_value + kBlockValues, Config::kValueDim);
    const auto get_row = [&](int64 token) {
      return (sequence * token_count + token) * kHeads + head;
    };
    const bool holds_state =
        Config::kStateThreads == Config::kThreads || threadIdx.x < Config::kStateThreads;
    StateTile state[kTiles] = {};
    if (const int64 predicted = indexer.predict_source(sequence); holds_state && predicted >= 0) {
      initial.prefetch(state, predicted, head, value, get_key_offset());
    }
    if (get_warp_index() < token_count) {
      prefetch_l2(&decay(sequence, get_warp_index(), head));
      prefetch_l2(&beta(sequence, get_warp_index(), head));
      norm.prefetch_gates(sequence, get_warp_index(), head);
    }
    pdl_wait();
    pdl_launch_dependents();

    const int64 source = indexer.get_source(sequence);
    if (source < 0) {
      for (int64 token = get_warp_index(); token < token_count; token += kWarps) {
        norm.store_zeros(get_row(token), first_value, end_value);
      }
      return;
    }
    if (holds_state) initial.load(state, source, head, value, get_key_offset());

    __shared__ TokenBuffer buffers[kTokensPerIteration];
    for (int64 first = 0; first < token_count; first += kTokensPerIteration) {
      const int count = min(token_count - first, int64(kTokensPerIteration));
      const int64 token = first + get_warp_index();
      typename GatedNorm<Config>::Gates gates;
      if (get_warp_index() < count) {
        gates = norm.load_gates(sequence, token, head);
        stage_token(buffers[get_warp_index()], sequence, token, head, first_value, source);
      }
      __syncthreads();
#pragma unroll 1
      for (int t = 0; holds_state && t < count; ++t) {
        update_state(state, buffers[t]);
        if (buffers[t].target >= 0) {
          snapshots.store(state, buffers[t].target, head, value, get_key_offset());
        }
      }
      __syncthreads();
      if (get_warp_index() < count) {
        norm.store_row(get_row(token), gates, first_value, end_value,
                       [&](int i) { return buffers[get_warp_index()].y[i - first_value]; });
      }
    }
  }
};
