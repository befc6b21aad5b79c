// A counting sort of pairs by expert. It splits each expert's pairs into M tiles of at most kTileM,
// as evenly as `kGranularity` allows.
//
// Every block builds the whole histogram, then scatters the pairs of the experts that it owns.
// Atomics decide the order within an expert. No result depends on that order, because MMA columns
// are independent.
#pragma once

#include "gemm/tile_schedule.cuh"
#include "moe/routing.cuh"
#include "ptx/mma.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct SortPairs {
  static constexpr int kThreads = Config::kThreads, kMaxSharedCounters = 4096;
  static constexpr int kGranularity = const_min(Config::kTileM, 2 * kMmaColumns);
  static constexpr int kInvalidIndex = -0x7fffffff;  // Stays negative when incremented per pair.

  typename Config::Routing routing;
  int64 pair_count, max_tiles;
  int* sorted_pairs;  // Followed by one counter per block and id, if shared memory has too few.
  MTile* tiles;       // Unused tiles get a count of 0. `tiles[max_tiles]` gets the tile count.

  // A block-wide exclusive prefix sum that starts at `total`. Adds the block's sum to `total`.
  static int compute_exclusive_sum(int value, int& total) {
    __shared__ int warp_sums[kThreads / kWarpSize];
    int sum = value;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int other = __shfl_up_sync(~0u, sum, distance);
      if (threadIdx.x % kWarpSize >= distance) sum += other;
    }
    __syncthreads();  // The previous call may still be reading `warp_sums`.
    if (threadIdx.x % kWarpSize == kWarpSize - 1) warp_sums[get_warp_index()] = sum;
    __syncthreads();
    const int partial = get_lane_index() < kThreads / kWarpSize ? warp_sums[get_lane_index()] : 0;
    sum +=
        total - value + __reduce_add_sync(~0u, get_lane_index() < get_warp_index() ? partial : 0);
    total += __reduce_add_sync(~0u, partial);
    return sum;
  }

  // The grid size is a power of two.
  static bool owns_expert(int id) { return (id & gridDim.x - 1) == blockIdx.x; }

  template <class Visitor>
  void for_each_valid_pair(Visitor visit) const {
    constexpr int kLoadsInFlight = 8;
    for (int first = threadIdx.x; first < pair_count; first += kLoadsInFlight * kThreads) {
      int ids[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int pair = first + i * kThreads;
        ids[i] = pair < pair_count ? routing.get_id(pair) : -1;
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (ids[i] >= 0) visit(first + i * kThreads, ids[i]);
      }
    }
  }

  __forceinline__ void sort_pairs(int* counters) const {
    const int id_count = routing.id_count;
    for (int id = threadIdx.x; id < id_count; id += kThreads) counters[id] = 0;
    const auto get_slot = [&](int id) { return routing.map_id_to_slot(id < id_count ? id : -1); };
    // This load overlaps with those of the ids.
    int first_slot = Config::kFollowsFetch ? 0 : get_slot(threadIdx.x);
    __syncthreads();
    for_each_valid_pair([&](int, int id) { atomicAdd(counters + id, 1); });
    if (Config::kFollowsFetch) {
      pdl_wait();
      first_slot = get_slot(threadIdx.x);
    }
    __syncthreads();

    int pair_total = 0, tile_total = 0;
    for (int base = 0; base < id_count; base += kThreads) {
      const int id = base + threadIdx.x, slot = base ? get_slot(id) : first_slot;
      const int count = slot < 0 ? 0 : counters[id];
      const int first = compute_exclusive_sum(count, pair_total);
      const int tile_count = ceil_div(count, Config::kTileM);
      MTile* tile = tiles + compute_exclusive_sum(tile_count, tile_total);
      for (int offset = 0, remaining = tile_count; remaining > 0 && owns_expert(id); --remaining) {
        const int size =
            min(count - offset, ceil_div(count - offset, remaining * kGranularity) * kGranularity);
        *tile++ = MTile::create(slot, first + offset, size, tile_count - remaining, tile_count);
        offset += size;
      }
      if (id < id_count) counters[id] = slot < 0 ? kInvalidIndex : first;
    }
    for (int i = tile_total + threadIdx.x; i <= max_tiles && owns_expert(0); i += kThreads) {
      tiles[i] = {0, 0, i == max_tiles ? tile_total : 0};
    }
    __syncthreads();
    for_each_valid_pair([&](int pair, int id) {
      const int index = owns_expert(id) ? atomicAdd(counters + id, 1) : kInvalidIndex;
      if (index >= 0) sorted_pairs[index] = pair;
    });
  }

  void run() const {
    // `FetchExperts` has waited for all earlier kernels, and writes only slots and the slot map.
    if (!Config::kFollowsFetch) pdl_wait();
    pdl_launch_dependents();
    __shared__ int counters[kMaxSharedCounters];
    // Two call sites, so that the common one compiles to shared-memory atomics.
    if (routing.id_count <= kMaxSharedCounters) return sort_pairs(counters);
    sort_pairs(sorted_pairs + pair_count + blockIdx.x * routing.id_count);
  }
};
