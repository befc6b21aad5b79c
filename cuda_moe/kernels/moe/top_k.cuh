// Top-k routing: each token's best experts and their scores. One warp handles one token.
// Lane e % 32 holds the sort key of expert e in a register.
#pragma once

#include "common/activation.cuh"
#include "common/arrays.cuh"
#include "common/warp.cuh"
#include "ptx/memory.cuh"

enum class Scoring { softmax, sigmoid, sqrtsoftplus };

constexpr float kLowestFloat = -0x1.fffffep127f;

// NaN ties with minus infinity, and the addition turns -0.0 into +0.0.
inline float canonicalize_rank(float rank) { return __fadd_rn(fmaxf(rank, kLowestFloat), 0); }

// An order-preserving map to integers, as in radix sort. Key 0 is below every canonical rank, and
// marks an excluded expert.
inline uint32 to_sort_key(float rank) {
  return __float_as_uint(rank) ^ (__float_as_int(rank) >> 31 | 0x80000000);
}

// It also has the interface of `Routing`, so that a kernel can route its own token.
template <class Config>
struct TopKRouter {
  using Logit = typename Config::Logit;
  using Bias = typename Config::Bias;
  static constexpr int kExperts = Config::kExperts, kPerLane = ceil_div(kExperts, kWarpSize);
  static constexpr int kTopK = Config::kTopK, kGroups = Config::kGroups;
  static constexpr bool kLimitsGroups = Config::kTopGroups < kGroups;
  // Logits still differ where scores have saturated.
  static constexpr bool kRanksByLogit = !is_present_v<Bias> && !kLimitsGroups;

  const Logit* logits;
  const Bias* bias;
  float64 scale;

  struct Selection {
    int ids[kTopK];
    float scores[kTopK];
  };

  static int get_expert(int i) { return i * kWarpSize + get_lane_index(); }
  static bool has_expert(int i) {
    return (i + 1) * kWarpSize <= kExperts || get_expert(i) < kExperts;
  }

  struct ScoreFunction {
    float row_max, inverse_sum;

    ScoreFunction(const float (&z)[kPerLane]) {
      if constexpr (Config::kScoring == Scoring::softmax) {
        row_max = kLowestFloat;
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) row_max = has_expert(i) ? fmaxf(row_max, z[i]) : row_max;
        row_max = warp_reduce_max(row_max);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) sum += has_expert(i) ? __expf(z[i] - row_max) : 0;
        inverse_sum = __fdividef(1, warp_reduce_sum(sum));
      }
    }

    float operator()(float z) const {
      if (Config::kScoring == Scoring::softmax) return expf(z - row_max) * inverse_sum;
      if (Config::kScoring == Scoring::sigmoid) return sigmoid(z);
      // For very negative z, softplus is e^z, which underflows long before its square root does.
      return z < -20 ? expf(z / 2) : sqrtf(clamp_min(z, 0) + log1pf(expf(-fabsf(z))));
    }
  };

  // Excludes the experts outside the top groups. Lane g % 32 handles group g, so the data is
  // transposed twice through shared memory.
  static void mask_groups(const float (&ranks)[kPerLane], uint32 (&keys)[kPerLane]) {
    constexpr int kGroupSize = kExperts / kGroups;
    __shared__ float all_ranks[kPerLane * kWarpSize], group_scores[kGroups];
    __shared__ bool is_selected[kGroups];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) all_ranks[get_expert(i)] = ranks[i];
    __syncwarp();
    for (int g = get_lane_index(); g < kGroups; g += kWarpSize) {
      float first = kLowestFloat, second = kLowestFloat;
#pragma unroll 32
      for (int i = 0; i < kGroupSize; ++i) {
        // The rotation by g avoids bank conflicts.
        const float rank = all_ranks[g * kGroupSize + uint32(i + g) % kGroupSize];
        second = fmaxf(second, fminf(first, rank));
        first = fmaxf(first, rank);
      }
      group_scores[g] = canonicalize_rank(Config::kSumsTopTwo ? first + second : first);
    }
    __syncwarp();
    for (int g = get_lane_index(); g < kGroups; g += kWarpSize) {
      int better_count = 0;
#pragma unroll 8
      for (int other = 0; other < kGroups; ++other) {
        better_count += group_scores[other] > group_scores[g] ||
                        (group_scores[other] == group_scores[g] && other < g);
      }
      is_selected[g] = better_count < Config::kTopGroups;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (has_expert(i) && !is_selected[get_expert(i) / kGroupSize]) keys[i] = 0;
    }
  }

  // The maximum of `Count` keys from index `First`, and its lowest index, by tree reduction.
  template <int First, int Count>
  static uint2 find_max_key(const uint32 (&keys)[kPerLane]) {
    if constexpr (Count == 1) {
      return {keys[First], First};
    } else {
      const uint2 a = find_max_key<First, Count / 2>(keys);
      const uint2 b = find_max_key<First + Count / 2, Count - Count / 2>(keys);
      return {max(a.x, b.x), b.x > a.x ? b.y : a.y};
    }
  }

  // Ties go to the lowest id.
  static void select_top_k(uint32 (&keys)[kPerLane], int* selected, int count) {
#pragma unroll 1
    for (int k = 0; k < count; ++k) {
      const uint2 lane_max = find_max_key<0, kPerLane>(keys);
      const int id = get_expert(lane_max.y);
      bool is_best = lane_max.x == __reduce_max_sync(~0u, lane_max.x);
      if (const uint32 lanes = __ballot_sync(~0u, is_best); lanes & lanes - 1) {
        is_best = id == __reduce_min_sync(~0u, is_best ? id : kExperts);
      }
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) keys[i] = is_best && lane_max.y == i ? 0 : keys[i];
      if (is_best) selected[k] = id;
    }
  }

  // The key of a 16-bit logit has free low bits for the id. Keys are then unique, and the next best
  // is the closest one below the last. For keys already selected, the difference wraps around.
  static void select_top_k_packed(uint32 (&keys)[kPerLane], int* selected, int count) {
    constexpr uint32 kIdMask = 0xfff;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      keys[i] = has_expert(i) ? (keys[i] | kIdMask) - get_expert(i) : 0;
    }
    uint32 upper_bound = ~0u;
#pragma unroll 1
    for (int k = 0; k < count; ++k) {
      uint32 gaps[2] = {~0u, ~0u};
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) gaps[i % 2] = min(gaps[i % 2], upper_bound - keys[i]);
      const uint32 best = upper_bound - __reduce_min_sync(~0u, min(gaps[0], gaps[1]));
      upper_bound = best - 1;
      if (get_lane_index() == 0) selected[k] = ~best & kIdMask;
    }
  }

  void prefetch_inputs(int64 token) const {
    for (int e = 8 * threadIdx.x; e < kExperts; e += 8 * blockDim.x) {
      prefetch_l2(logits + token * kExperts + e);
      prefetch_l2(bias + e);
    }
  }

  static Selection& get_selection() {
    __shared__ Selection selection;
    return selection;
  }

  // Collective over one warp of the block. Selects the best `count` experts, which must be all
  // `kTopK` if their scores are needed.
  template <bool NeedsScores>
  const Selection& select(int64 token, int count) const {
    const Logit* row = logits + token * kExperts;
    float z[kPerLane], ranks[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      z[i] = has_expert(i) ? to_float(row[get_expert(i)]) : 0;
      ranks[i] = has_expert(i) ? load_optional(bias, get_expert(i), 0) : 0;
    }
    const ScoreFunction compute_score(z);
    uint32 keys[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      ranks[i] = canonicalize_rank(kRanksByLogit ? z[i] : compute_score(z[i]) + ranks[i]);
      keys[i] = has_expert(i) ? to_sort_key(ranks[i]) : 0;
    }
    if constexpr (kLimitsGroups) mask_groups(ranks, keys);

    Selection& selection = get_selection();
    if constexpr (kRanksByLogit && sizeof(Logit) == 2) {
      select_top_k_packed(keys, selection.ids, count);
    } else {
      select_top_k(keys, selection.ids, count);
    }
    if constexpr (NeedsScores) {
      __syncwarp();
      float sum = 0;
      for (int k = get_lane_index(); k < kTopK; k += kWarpSize) {
        sum += selection.scores[k] = compute_score(to_float(row[selection.ids[k]]));
      }
      sum = Config::kNormalizes ? warp_reduce_sum(sum) + 1e-20f : 1;
      for (int k = get_lane_index(); k < kTopK; k += kWarpSize) {
        selection.scores[k] = selection.scores[k] / sum * float(scale);
      }
    }
    return selection;
  }

  template <bool NeedsScores>
  void prepare_pairs(int64 token, int count) const {
    if (get_warp_index() == 0) select<NeedsScores>(token, count);
    __syncthreads();
  }

  int get_slot(uint32 pair) const { return get_selection().ids[pair % kTopK]; }
  float get_score(const None*, uint32 pair) const { return get_selection().scores[pair % kTopK]; }
};
