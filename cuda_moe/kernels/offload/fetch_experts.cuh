// One pass of a device-managed expert cache: lookup, eviction and copies, with the same replacement
// policy as the host's cache. An expert's key, `layer * kExperts + id`, is also its host slot.
//
// No block waits for another. Each computes the same evictions from the same tables, and the last
// one to finish reading the tables updates them.
#pragma once

#include "offload/expert_copier.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct FetchExperts {
  static constexpr int kThreads = Config::kThreads, kWarps = kThreads / kWarpSize;
  static constexpr int kExperts = Config::kExperts, kPerThread = ceil_div(kExperts, kThreads);

  struct Counters {
    uint64 hits, misses, tokens, nanoseconds;
    uint32 finished_blocks;
  };

  const typename Config::Id* ids;
  int64 pair_count, layer, layer_count, slot_count, counted_tokens, is_decode;
  int64 first_id, end_id;  // The experts of this pass.
  int* pass_map;           // In a multi-pass call, receives the slot map of this pass alone.
  int* expert_to_slot;
  int* slot_to_expert;
  float2* access_frequency;  // A fast and a slow exponential moving average per expert.
  Counters* counters;
  ExpertArray arrays[Config::kArrays];

  static uint64 read_global_timer() {
    uint64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
  }

  void mark_requested(bool* is_requested) const {
    constexpr int kLoadsInFlight = 16;
    for (int64 first = threadIdx.x; first < pair_count; first += kLoadsInFlight * kThreads) {
      int64 loaded_ids[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int64 pair = first + i * kThreads;
        loaded_ids[i] = pair < pair_count ? int64(ids[pair]) : -1;
      }
#pragma unroll
      for (int64 id : loaded_ids) {
        if (id >= first_id && id < end_id) is_requested[id] = true;
      }
    }
  }

  // Eviction candidates, each with its expert's expected reuse distance in the high word and its
  // slot in the low word. Positive floats order like their bits, so the largest candidate is
  // evicted first. 0 means none.
  struct Candidates {
    uint64 first, second;
  };

  // The two largest candidates below `bound` among this thread's slots. The second one usually
  // avoids another scan.
  Candidates find_candidates(uint64 bound, const bool* is_requested) const {
    constexpr int kLoadsInFlight = 8;
    const int layers = layer_count;
    Candidates best = {};
    for (int base = threadIdx.x; base < slot_count; base += kLoadsInFlight * kThreads) {
      int keys[kLoadsInFlight];
      float2 frequencies[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        keys[i] = __ldcg(slot_to_expert + min(base + i * kThreads, int(slot_count) - 1));
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        frequencies[i] = __ldcg(access_frequency + max(keys[i], 0));
      }
      scheduling_barrier();
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int slot = base + i * kThreads, slot_layer = keys[i] / kExperts;
        const int layer_distance = slot_layer - layer - 1 + (slot_layer > layer ? 0 : layers);
        const float reuse_distance =
            float(layer_distance) / layers + 1 / (frequencies[i].x + frequencies[i].y + 1e-9f);
        const bool is_empty = keys[i] < 0;
        const bool is_in_use = !is_empty && slot_layer == layer && is_requested[keys[i] % kExperts];
        const uint64 candidate =
            uint64(__float_as_uint(is_empty ? 1e30f : reuse_distance)) << 32 | slot;
        if (slot >= slot_count || is_in_use || candidate >= bound) continue;
        best = {max(best.first, candidate), max(best.second, min(best.first, candidate))};
      }
    }
    return best;
  }

  void select_victims(int* victims, int count, const bool* is_requested) const {
    __shared__ uint64 warp_maxima[kWarps];
    Candidates candidates = find_candidates(~0ull, is_requested);
    for (int i = 0; i < count; ++i) {
      uint64 best = warp_reduce_max(candidates.first);
      if (get_lane_index() == 0) warp_maxima[get_warp_index()] = best;
      __syncthreads();
      for (uint64 other : warp_maxima) best = max(best, other);
      if (candidates.first == best) {
        victims[i] = uint32(best);
        candidates = {candidates.second, 0};
        if (!candidates.first && i + 1 < count && slot_count > kThreads) {
          candidates = find_candidates(best, is_requested);
        }
      }
      __syncthreads();
    }
  }

  // Returns true in the last block to call it. The counter then wraps to zero for the next launch.
  bool signal_tables_read() const {
    bool is_last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      is_last = atomicInc(&counters->finished_blocks, gridDim.x - 1) == gridDim.x - 1;
      __threadfence();
    }
    return __syncthreads_or(is_last);
  }

  // `miss_mask` has one bit per expert. Returns whether this block updated the tables.
  bool load_misses(const uint32* miss_mask, int count, const bool* is_requested) const {
    const uint64 start_time = read_global_timer();
    __shared__ int victims[kExperts];
    select_victims(victims, count, is_requested);
    const bool updates_tables = signal_tables_read();
    ExpertCopier<Config> copier;
    for (int word = 0, i = 0; i < count; ++word) {
      for (uint32 bits = miss_mask[word]; bits; bits &= bits - 1, ++i) {
        const int key = layer * kExperts + word * kWarpSize + __ffs(bits) - 1, slot = victims[i];
        if (updates_tables && i % kThreads == threadIdx.x) {
          if (const int evicted = __ldcg(slot_to_expert + slot); evicted >= 0) {
            expert_to_slot[evicted] = -1;
          }
          slot_to_expert[slot] = key, expert_to_slot[key] = slot;
        }
        copier.copy_expert(arrays, key, slot);
      }
    }
    if (updates_tables && threadIdx.x == 0) {
      atomicAdd(&counters->nanoseconds, read_global_timer() - start_time);
    }
    return updates_tables;
  }

  void run() const {
    __shared__ bool is_requested[kPerThread * kThreads];
    __shared__ uint32 miss_mask[kPerThread * kWarps];
    for (int i = 0; i < kPerThread; ++i) is_requested[i * kThreads + threadIdx.x] = false;
    __syncthreads();
    // The order matters: `SortPairs` reads ids before it waits for this kernel.
    pdl_wait();
    pdl_launch_dependents();

    // The table loads overlap with those of the ids, so a call without misses stalls only once.
    int slots[kPerThread];
    float2 frequencies[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int key = layer * kExperts + min(i * kThreads + threadIdx.x, kExperts - 1);
      slots[i] = __ldcg(expert_to_slot + key), frequencies[i] = __ldcg(access_frequency + key);
    }
    scheduling_barrier();
    mark_requested(is_requested);
    __syncthreads();

    int hits = 0, misses = 0;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const bool requested = is_requested[i * kThreads + threadIdx.x];
      const bool is_hit = requested && slots[i] >= 0;
      const uint32 bits = __ballot_sync(~0u, requested && !is_hit);
      if (get_lane_index() == 0) miss_mask[i * kWarps + get_warp_index()] = bits;
      hits += __syncthreads_count(is_hit), misses += __syncthreads_count(requested && !is_hit);
    }
    if (!(misses > 0 ? load_misses(miss_mask, misses, is_requested) : blockIdx.x == 0)) return;
    if (pass_map) {
      __syncthreads();  // Other threads have written the new slots.
      for (int id = threadIdx.x; id < kExperts; id += kThreads) {
        pass_map[id] = is_requested[id] ? __ldcg(expert_to_slot + layer * kExperts + id) : -1;
      }
    }

#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int id = i * kThreads + threadIdx.x;
      if (!is_decode || id < first_id || id >= end_id) continue;
      access_frequency[layer * kExperts + id] = {
          frequencies[i].x * Config::kFastDecay + is_requested[id] * Config::kFastGain,
          frequencies[i].y * Config::kSlowDecay + is_requested[id] * Config::kSlowGain};
    }
    if (threadIdx.x > 0) return;
    atomicAdd(&counters->hits, hits);
    atomicAdd(&counters->misses, misses);
    atomicAdd(&counters->tokens, counted_tokens);
  }
};
