// Selects one row's token per block, and writes the inputs of the next step: the token's embedding,
// its position, and whether the row has stopped.
//
// Top-k and top-p are radix selections, with one histogram bin per thread. The chunks' maxima bound
// the threshold first, so that the passes read only the few chunks that can hold a candidate.
#pragma once

#include "step/sampling.cuh"

template <class Config>
struct SelectToken {
  using Embedding = typename Config::Embedding;
  static constexpr int kVocabulary = Config::kVocabulary, kChunkSize = Config::kChunkSize;
  static constexpr int kChunks = ceil_div(kVocabulary, kChunkSize);
  static constexpr int kThreads = Config::kThreads, kChunksPerThread = ceil_div(kChunks, kThreads);
  static constexpr uint32 kBins = kThreads, kMaxKey = kBins * kBins - 1;
  static_assert(kThreads == kWarpSize * kWarpSize);
  // Probabilities are fixed-point numbers, since integer atomics do not depend on their order.
  static constexpr float kTotalMass = 0x1p31f;
  // A token that is less likely than exp(-30) times the best one is never a candidate.
  static constexpr float kMaxLogRatio = 30;

  SamplingBatch batch;
  const Embedding* embedding;
  float64 embedding_scale;
  Embedding* hidden;
  int32 *slots, *ring;

  // Returns, in lane i of every warp, the `value` of warp i's last lane.
  template <class T>
  static T exchange_across_warps(T value) {
    __shared__ T values[kWarpSize];
    __syncthreads();  // The previous call may still be reading.
    if (get_lane_index() == kWarpSize - 1) values[get_warp_index()] = value;
    __syncthreads();
    return values[get_lane_index()];
  }

  static Candidate block_reduce_max(Candidate value) {
    return warp_reduce_max(exchange_across_warps(warp_reduce_max(value)));
  }

  // Maps the distance below the best logit to an ascending key. A unit is 8e-6 at distance 0, and
  // 3e-5 at distance 8. Logits with equal keys count as ties.
  static uint32 get_key(float distance) {
    return min(uint32((1 - __fdividef(8, distance + 8)) * (kMaxKey + 1)), kMaxKey);
  }

  // `for_each(add)` calls `add(bin, weight)`. Returns the first bin at which the cumulative weight
  // reaches `target`, or else the last bin, and subtracts the earlier bins from `target`. A
  // positive `fraction` of the total weight replaces `target`.
  template <class ForEach>
  static uint32 find_bin(ForEach for_each, uint32& target, float fraction = 0) {
    __shared__ uint32 histogram[kBins], found_bin, remainder;
    histogram[threadIdx.x] = 0;
    __syncthreads();
    for_each([](uint32 bin, uint32 weight) { atomicAdd(&histogram[bin], weight); });
    __syncthreads();
    const uint32 weight = histogram[threadIdx.x];
    uint32 cumulative = weight;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32 other = __shfl_up_sync(~0u, cumulative, distance);
      if (get_lane_index() >= distance) cumulative += other;
    }
    const uint32 warp_total = exchange_across_warps(cumulative);
    cumulative += __reduce_add_sync(~0u, get_lane_index() < get_warp_index() ? warp_total : 0);
    if (fraction > 0) target = __float2uint_ru(fraction * __reduce_add_sync(~0u, warp_total));
    target = max(target, 1u);
    if (cumulative - weight < target && (cumulative >= target || threadIdx.x == kBins - 1)) {
      found_bin = threadIdx.x, remainder = target - (cumulative - weight);
    }
    __syncthreads();
    target = remainder;
    return found_bin;
  }

  // As `find_bin`, for both digits of a key.
  template <class ForEach>
  static uint32 find_key(ForEach for_each, uint32 target, float fraction = 0) {
    const auto add_high_digits = [&](auto add) {
      for_each([&](uint32 key, uint32 weight) { add(key / kBins, weight); });
    };
    const uint32 high = find_bin(add_high_digits, target, fraction);
    const auto add_low_digits = [&](auto add) {
      for_each([&](uint32 key, uint32 weight) {
        if (key / kBins == high) add(key % kBins, weight);
      });
    };
    return high * kBins + find_bin(add_low_digits, target);
  }

  // Returns this thread's best noisy candidate among the tokens that pass the filters.
  static Candidate sample_filtered(const float* logits, const Chunk (&chunks)[kChunksPerThread],
                                   float top, const SamplingSettings& settings,
                                   const GumbelNoise& noise) {
    const float temperature = settings.temperature, scale = -settings.get_inverse_temperature();
    const float top_p = fmaxf(settings.top_p, 1e-30f);
    const uint32 top_k = fmin(settings.top_k, float64(kVocabulary));
    const auto for_each_chunk = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kChunksPerThread; ++i) {
        const int index = i * kThreads + threadIdx.x;
        if (index < kChunks) visit(index, top - get_score(chunks[i].best), chunks[i].mass);
      }
    };
    float total = 0;
    for_each_chunk(
        [&](int, float distance, float mass) { total += mass * __expf(distance * scale); });
    const float unit = kTotalMass / warp_reduce_sum(exchange_across_warps(warp_reduce_sum(total)));
    const auto get_mass = [&](float distance) {
      return __float2uint_rn(unit * __expf(distance * scale));
    };

    // Top-p is relative to the mass of the top k, including tokens that min-p then removes.
    const float max_distance = temperature * fminf(-logf(settings.min_p), kMaxLogRatio);
    uint32 max_key = get_key(top_k ? temperature * kMaxLogRatio : max_distance);
    const uint32 nucleus_mass = top_p * kTotalMass;
    if (top_k || top_p < 1) {
      uint32 target = top_k ? top_k : nucleus_mass;
      const auto add_maxima = [&](auto add) {
        for_each_chunk([&](int, float distance, float) {
          add(get_key(distance) / kBins, top_k ? 1 : get_mass(distance));
        });
      };
      max_key = min(max_key, find_bin(add_maxima, target) * kBins + kBins - 1);
    }

    __shared__ int candidate_chunks[kChunks], chunk_count;
    if (threadIdx.x == 0) chunk_count = 0;
    __syncthreads();
    for_each_chunk([&](int index, float distance, float) {
      if (get_key(distance) <= max_key) candidate_chunks[atomicAdd(&chunk_count, 1)] = index;
    });
    __syncthreads();
    const auto for_each_token = [&](auto visit) {
      constexpr int kUnroll = 4;
      const int count = chunk_count * kChunkSize;
      for (int first = threadIdx.x; first < count; first += kUnroll * kThreads) {
        int tokens[kUnroll];
        float values[kUnroll];
#pragma unroll
        for (int j = 0; j < kUnroll; ++j) {
          const int i = first + j * kThreads;
          tokens[j] = i < count ? candidate_chunks[i / kChunkSize] * kChunkSize + i % kChunkSize
                                : kVocabulary;
          values[j] = logits[min(tokens[j], kVocabulary - 1)];
        }
#pragma unroll
        for (int j = 0; j < kUnroll; ++j) {
          const uint32 key = get_key(top - values[j]);
          if (tokens[j] < kVocabulary && key <= max_key) visit(tokens[j], values[j], key);
        }
      }
    };

    if (top_k) {
      const auto add_counts = [&](auto add) {
        for_each_token([&](int, float, uint32 key) { add(key, 1); });
      };
      max_key = min(max_key, find_key(add_counts, top_k));
    }
    if (top_p < 1) {
      const auto add_masses = [&](auto add) {
        for_each_token([&](int, float logit, uint32 key) { add(key, get_mass(top - logit)); });
      };
      max_key = min(max_key, find_key(add_masses, nucleus_mass, top_k ? top_p : 0));
    }
    Candidate best = 0;
    for_each_token([&](int token, float logit, uint32) {
      if (top - logit > max_distance) return;
      best = max(best, pack_candidate(noise.perturb_logit(logit, token), token));
    });
    return best;
  }

  // It does not launch its dependents early, so the next step may read `positions` before it waits.
  void run() const {
    const int64 row = blockIdx.x;
    pdl_wait();
    Chunk chunks[kChunksPerThread];
    Candidate best = 0;
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      chunks[i] = batch.chunks[row * kChunks + min(i * kThreads + int(threadIdx.x), kChunks - 1)];
      best = max(best, chunks[i].best);
    }
    const SamplingSettings settings = *batch.settings;
    const int position = batch.positions[row] + 1;
    if (position <= 0) return;

    best = block_reduce_max(best);
    if (settings.has_filter()) {
      const float* logits = batch.logits + row * kVocabulary;
      const GumbelNoise noise(settings, row, position);
      const Candidate sample =
          block_reduce_max(sample_filtered(logits, chunks, get_score(best), settings, noise));
      if (sample) best = sample;  // NaN logits may leave no candidate.
    }

    const int64 token = get_token(best);
    uint8& flags = batch.flags[row * kVocabulary + token];
    const uint8 previous_flags = threadIdx.x == 0 ? flags : 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < Config::kHidden; i += kThreads) {
      const float value = to_float(embedding[token * Config::kHidden + i]) * float(embedding_scale);
      hidden[row * Config::kHidden + i] = from_float<Embedding>(value);
    }
    if (threadIdx.x > 0) return;
    ring[row * Config::kRingSize + position % Config::kRingSize] = token;
    flags = previous_flags | kSeenFlag;
    batch.positions[row] = previous_flags & kStopFlag ? -1 : position;
    if (previous_flags & kStopFlag) slots[row] = -1;
  }
};
