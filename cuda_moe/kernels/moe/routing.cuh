// Maps token-expert pairs to weight slots, and computes the shared expert's gate.
#pragma once

#include "common/activation.cuh"
#include "common/arrays.cuh"
#include "common/row_vector.cuh"
#include "common/warp.cuh"

// Without ids, pair p uses expert `first_expert + p * expert_step`.
template <class Id, class Slot>
struct Routing {
  const Id* ids;
  const Slot* slot_map;
  int64 id_count, slot_count, first_expert, expert_step;

  // Returns -1 if `index` is out of range. Narrowing it first could wrap it into range.
  static int check_index(int64 index, int64 count) {
    return index >= 0 && index < count ? index & 0x7fffffff : -1;
  }

  int get_id(int64 pair) const {
    if constexpr (is_present_v<Id>) return check_index(ids[pair], id_count);
    return first_expert + pair * expert_step;
  }

  int map_id_to_slot(int id) const {
    if constexpr (is_present_v<Slot>) return id < 0 ? -1 : check_index(slot_map[id], slot_count);
    return id;
  }

  // Negative if the pair has no expert.
  int get_slot(int64 pair) const { return map_id_to_slot(get_id(pair)); }

  template <class Score>
  static float get_score(const Score* scores, int64 pair) {
    return load_optional(scores, pair, 1);
  }

  // A block calls this before it reads the first `count` pairs of `token`. See `TopKRouter`.
  template <bool NeedsScores>
  static void prepare_pairs(int64 token, int count) {}
};

// sigmoid(dot(x[token], gate)), or 1 without a gate. Collective over a block of `Threads` threads.
template <int Width, int Threads, class X, class Gate>
inline float compute_shared_gate(const X* x, const Gate* gate, int64 token) {
  if constexpr (!is_present_v<Gate>) {
    return 1;
  } else {
    constexpr int kCount = kElementsPerThread;
    float sum = 0;
    for (int column = threadIdx.x * kCount; column < Width; column += Threads * kCount) {
      const auto values = load_vector<kCount, Width>(x, token, column);
      const auto weights = load_vector<kCount, Width>(gate, 0, column);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sum += values[i] * weights[i];
    }
    return sigmoid(block_reduce_sum<Threads>(sum));
  }
}
