// Flash attention for several query tokens, as a persistent kernel with specialized warps.
//
// A query tile has consecutive (token, head) rows of one KV head, so grouped heads share their key
// tiles. The last four warps copy tiles to shared memory, and each other warp computes 16 rows.
#pragma once

#include "attention/softmax.cuh"
#include "ptx/sync.cuh"
#include "ptx/wgmma.cuh"

// The host generates these for the kernel's dtype and tile sizes, since they list every register.
void wgmma_scores(Accumulator* scores, uint64 queries, uint64 keys, int accumulates);
void wgmma_values(Accumulator* output, uint32 a0, uint32 a1, uint32 a2, uint32 a3, uint64 values);

constexpr int kProducerThreads = 4 * kWarpSize;

// A ring of tiles from the producer warps to the consumer warps. `step` counts all tiles so far.
template <class TileType, int Stages>
struct TileRing {
  struct Barriers {
    MBarrier full[Stages], empty[Stages];

    void init(int consumer_threads) {
      for (int i = 0; i < Stages; ++i)
        full[i].init(kProducerThreads), empty[i].init(consumer_threads);
    }
  };

  TileType* tiles;
  Barriers& barriers;
  uint32 step = 0;

  template <class Copy>
  void produce(Copy copy) {
    barriers.empty[step % Stages].wait(step / Stages - 1);
    copy(tiles[step % Stages]);
    // Arrives once this thread's copies are complete.
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(
                     to_shared_address(barriers.full + step++ % Stages))
                 : "memory");
  }

  TileType& acquire() {
    barriers.full[step % Stages].wait(step / Stages);
    return tiles[step % Stages];
  }

  void release() { barriers.empty[step++ % Stages].arrive(); }
};

template <class Config>
struct AttentionPrefill {
  using T = typename Config::T;
  using Problem = AttentionProblem<Config>;
  static constexpr int kConsumerThreads = Config::kThreads - kProducerThreads;
  static constexpr int kRows = kConsumerThreads / kWarpSize * kMmaRows, kKeys = Config::kKeys;
  static constexpr int kGroupSize = Config::kGroupSize;
  static constexpr bool kUsesWgmma = Config::kUsesWgmma;
  using Softmax = OnlineSoftmax<Config, kKeys>;
  using QueryTile = Tile<T, kRows, Config::kHeadSize>;
  using KeyTile = Tile<T, kKeys, Config::kHeadSize>;
  using ValueTile = Tile<T, kKeys, Config::kValueSize>;

  Problem problem;
  int64 group_count, tiles_per_group;  // A group is one KV head of one sequence.

  struct SharedStorage {
    QueryTile queries[Config::kQueryStages];
    KeyTile keys[Config::kStages];
    ValueTile values[Config::kStages];
  };
  static_assert(sizeof(SharedStorage) <= Config::kSharedBytes);

  struct Rings {
    TileRing<QueryTile, Config::kQueryStages> queries;
    TileRing<KeyTile, Config::kStages> keys;
    TileRing<ValueTile, Config::kStages> values;
  };

  // One query tile, and the range of keys that it sees.
  struct Work {
    int sequence, key_head, first_token, first_member, row_count, position, first_key, end_key;

    int get_token(uint32 row) const { return first_token + (first_member + row) / kGroupSize; }
    int get_head(uint32 row) const {
      return key_head * kGroupSize + (first_member + row) % kGroupSize;
    }
    // The last key that `row` sees.
    int get_position(int row) const { return position + (Config::kIsCausal ? get_token(row) : 0); }
  };

  // Tiles are ordered by decreasing cost, and dealt to the blocks in alternating directions.
  template <class Visitor>
  void for_each_work(Visitor visit) const {
    const uint32 groups = group_count, count = groups * tiles_per_group;
    for (uint32 wave = 0;; ++wave) {
      const uint32 index = wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      if (index >= count) return;
      const uint64 first_row = (tiles_per_group - 1 - index / groups) * kRows;
      Work work = {int(index % groups / Config::kKeyHeads), int(index % Config::kKeyHeads),
                   int(first_row / kGroupSize), int(first_row % kGroupSize),
                   int(min(problem.length * kGroupSize - first_row, uint64(kRows)))};
      work.position = problem.load_position(work.sequence);
      work.end_key = min(work.get_position(work.row_count - 1), int(problem.capacity) - 1) + 1;
      work.first_key = max(min(work.get_position(0), work.end_key) - int(problem.window) + 1, 0);
      visit(work);
    }
  }

  // Every query tile gets at least one key tile, which may be all zeros.
  void run_producer(Rings& rings) const {
    for_each_work([&](const Work& work) {
      const auto produce = [&](auto& ring, const Heads<T>& cache, int key) {
        const T* first = &cache(work.sequence, work.key_head, key);
        ring.produce([&](auto& tile) {
          tile.template copy_rows<kProducerThreads>(first, cache.strides[2], work.end_key - key);
        });
      };
      const auto get_query = [&](int row) {
        return &problem.q(work.sequence, work.get_head(row), work.get_token(row));
      };
      rings.queries.produce([&](QueryTile& tile) {
        tile.template gather_rows<kProducerThreads>(get_query, work.row_count);
      });
      produce(rings.keys, problem.keys, work.first_key);
      for (int key = work.first_key + kKeys;; key += kKeys) {
        if (key < work.end_key) produce(rings.keys, problem.keys, key);
        produce(rings.values, problem.values, key - kKeys);
        if (key >= work.end_key) break;
      }
    });
    cp_async_commit();
    cp_async_wait<0>();
  }

  static void start_scores(Softmax& softmax, QueryTile& queries, KeyTile& keys, int warp) {
    if constexpr (kUsesWgmma) {
      wgmma_fence();
#pragma unroll
      for (int column = 0; column < Config::kHeadSize; column += kMmaK) {
        wgmma_scores(softmax.scores, queries.get_descriptor(0, column) + warp / 4 * (64 * 128 / 16),
                     keys.get_descriptor(0, column), column > 0);
      }
      wgmma_commit();
    } else {
      softmax.compute_scores(queries, warp * kMmaRows, keys);
    }
  }

  static void start_values(Softmax& softmax, ValueTile& values) {
    if constexpr (kUsesWgmma) {
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < Softmax::kKeySteps; ++step) {
        const auto& a = softmax.weights[step];
        wgmma_values(softmax.output, a[0][0].term[0], a[1][0].term[0], a[0][1].term[0],
                     a[1][1].term[0], values.get_descriptor(step * kMmaK, 0));
      }
      wgmma_commit();
    } else {
      softmax.accumulate_values(values);
    }
  }

  // The empty statements keep the compiler from moving uses of `results` above the wait.
  template <int Pending, int Count>
  static void wait_for(Accumulator (&results)[Count]) {
    if constexpr (kUsesWgmma) {
      wgmma_wait<Pending>();
#pragma unroll
      for (int i = 0; i < 4 * Count; ++i) asm volatile("" : "+f"(results[i / 4][i / 2 % 2][i % 2]));
    }
  }

  void compute_tile(Rings& rings, const Work& work, int warp) const {
    const auto get_row = [&](int r) { return warp * kMmaRows + 8 * r + get_quad_index(); };
    // Rows past the last one are not stored, and take its mask.
    const int rows[2] = {min(get_row(0), work.row_count - 1), min(get_row(1), work.row_count - 1)};
    const int last_keys[2] = {min(work.get_position(rows[0]), work.end_key - 1),
                              min(work.get_position(rows[1]), work.end_key - 1)};
    const int window = problem.window;
    Softmax softmax;
    const auto exponentiate = [&](int first_key) {
      const bool is_partial =
          first_key + kKeys - 1 > last_keys[0] || last_keys[1] - first_key >= window;
      if (!Config::kFoldsScale || __any_sync(~0u, is_partial)) {
        softmax.for_each_score([&](float& score, int r, int key) {
          const bool is_visible = uint32(last_keys[r] - first_key - key) < window;
          if (!Config::kFoldsScale) score *= float(problem.scale);
          score = problem.mask_score(score, is_visible, work.sequence, work.get_head(rows[r]),
                                     work.get_token(rows[r]), first_key + key);
        });
      }
      softmax.exponentiate_scores(problem.scale);
    };

    QueryTile& queries = rings.queries.acquire();
    KeyTile& first_keys = rings.keys.acquire();
    if (kUsesWgmma) fence_async_proxy();
    start_scores(softmax, queries, first_keys, warp);
    wait_for<0>(softmax.scores);
    rings.keys.release();
    exponentiate(work.first_key);
    softmax.update_weights();
    // With wgmma, the softmax of one key tile overlaps the product with the previous tile's values.
    // The two warpgroups also alternate (ping-pong), so one's softmax overlaps the other's MMAs.
    for (int key = work.first_key + kKeys; key < work.end_key; key += kKeys) {
      KeyTile& keys = rings.keys.acquire();
      ValueTile& values = rings.values.acquire();
      if (kUsesWgmma) fence_async_proxy();
      if (kUsesWgmma) named_barrier_sync<kConsumerThreads>(1 + warp / 4);
      start_scores(softmax, queries, keys, warp);
      start_values(softmax, values);
      if (kUsesWgmma) signal_warpgroup(1 - warp / 4);
      wait_for<1>(softmax.scores);
      rings.keys.release();
      exponentiate(key);
      wait_for<1>(softmax.scores);
      if (kUsesWgmma) scheduling_barrier();  // Keeps the next wait after the exponentials.
      wait_for<0>(softmax.output);
      rings.values.release();
      softmax.update_weights();
    }
    rings.queries.release();
    ValueTile& last_values = rings.values.acquire();
    if (kUsesWgmma) fence_async_proxy();
    start_values(softmax, last_values);
    wait_for<0>(softmax.output);
    rings.values.release();

#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int head = work.get_head(rows[r]), token = work.get_token(rows[r]);
      const float factor =
          problem.get_normalizer(softmax.maxima[r], softmax.reduce_sum(r), problem.load_sink(head),
                                 work.get_position(rows[r]));
      if (get_row(r) >= work.row_count) continue;
      constexpr int kPairs = Config::kValueSize / kMmaColumns;
      typename Problem::Pair gates[kPairs];
#pragma unroll
      for (int n = 0; n < kPairs; ++n) {
        gates[n] = problem.load_gate(work.sequence, head, token, 8 * n + 2 * get_quad_lane());
      }
      T* out = &problem.out(work.sequence, head, token) + 2 * get_quad_lane();
#pragma unroll
      for (int n = 0; n < kPairs; ++n) {
        const float (&pair)[2] = softmax.output[n][r];
        Problem::store_output(out + 8 * n, pair[0], pair[1], factor, gates[n]);
      }
    }
  }

  static void signal_warpgroup(int warpgroup) {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + warpgroup), "n"(kConsumerThreads) : "memory");
  }

  void run() const {
    extern __shared__ __align__(1024) char shared_memory[];
    auto& shared = *reinterpret_cast<SharedStorage*>(shared_memory);
    __shared__ typename decltype(Rings::queries)::Barriers query_barriers;
    __shared__ typename decltype(Rings::keys)::Barriers key_barriers;
    __shared__ typename decltype(Rings::values)::Barriers value_barriers;
    Rings rings = {{shared.queries, query_barriers},
                   {shared.keys, key_barriers},
                   {shared.values, value_barriers}};
    if (threadIdx.x == 0) {
      query_barriers.init(kConsumerThreads), key_barriers.init(kConsumerThreads),
          value_barriers.init(kConsumerThreads);
    }
    __syncthreads();
    pdl_wait();
    pdl_launch_dependents();
    // The shuffle tells the compiler that the index is warp-uniform.
    const int warp = __shfl_sync(~0u, get_warp_index(), 0);
    if (warp >= kConsumerThreads / kWarpSize) {
      if constexpr (kUsesWgmma) warpgroup_reg_dealloc<56>();
      run_producer(rings);
    } else {
      if constexpr (kUsesWgmma) warpgroup_reg_alloc<224>();
      if (kUsesWgmma && warp >= 4) signal_warpgroup(0);
      for_each_work([&](const Work& work) { compute_tile(rings, work, warp); });
    }
  }
};
