// The compute-bound grouped GEMM, for many pairs per expert. It is persistent and warp-specialized.
//
// Thread blocks claim work tiles dynamically. A work tile is one M tile times one warp tile per
// consumer warp. Four producer warps gather the inputs into a multistage pipeline. Consumers load
// weights directly into registers, and dequantize each once per M tile.
#pragma once

#include "gemm/grouped_gemm.cuh"

template <class Config>
struct GroupedGemmPersistent : GroupedGemmBase<Config> {
  using Base = GroupedGemmBase<Config>;
  using Base::mlp, Base::schedule, Base::x;
  using typename Base::Stage, typename Base::Weights, typename Base::WeightTile;
  static constexpr bool kUsesWgmma = Config::kMaxMmaSyncFragments == 0;
  static constexpr int kProducerWarps = 4, kStages = Config::kStages;
  static constexpr int kConsumerWarps = Config::kThreads / kWarpSize - kProducerWarps;
  static constexpr int kTileN = kConsumerWarps * Weights::kOutputsPerWarp;
  static constexpr int kNTiles = ceil_div(Base::Output::kPositions, kTileN);

  struct alignas(16) WorkTile {
    int slot, first, count, n_tile;
  };

  // Rasterizes in groups of `kGroupM` M tiles, with M fastest. Concurrent blocks then share both
  // weights and inputs in L2, however large an expert is. Past the last tile, `count` is 0.
  WorkTile get_work_tile(uint32 index) const {
    constexpr uint32 kGroupM = 8, kTilesPerGroup = kGroupM * kNTiles;
    const uint32 m_tiles = schedule.get_tile_count(), first_m = index / kTilesPerGroup * kGroupM;
    const uint32 index_in_group = index % kTilesPerGroup;
    if (index >= m_tiles * kNTiles) return {};
    const uint32 group_size = min(kGroupM, m_tiles - first_m);
    const MTile m_tile = schedule[first_m + index_in_group % group_size];
    return {m_tile.slot, m_tile.first, m_tile.count, int(index_in_group / group_size)};
  }

  struct SharedStorage {
    Stage inputs[kStages];
    typename Base::TileRows rows[kStages];
    // Consumers have no spare registers, so they read these in a tile's last K block.
    WorkTile tiles[kStages], next_tiles[kStages];
    MBarrier full[kStages], empty[kStages];
  };
  static_assert(sizeof(SharedStorage) <= Config::kSharedBytes);

  // Advances once per K block, continuously across work tiles.
  struct PipelineState {
    uint32 stage = 0, phase = 0;

    void advance() {
      if (++stage == kStages) stage = 0, ++phase;
    }
  };

  // Marks the stage before `state` as full. The producer executes the proxy fence, because in a
  // consumer it would queue behind the producer's pending copies.
  template <int Pending>
  static void producer_commit(SharedStorage& storage, const PipelineState& state) {
    cp_async_wait<Pending>();
    fence_async_proxy();
    if (state.stage > 0 || state.phase > 0) {
      storage.full[(state.stage + kStages - 1) % kStages].arrive();
    }
  }

  // All producer warps fill each stage together, which minimizes its refill latency.
  void run_producer(SharedStorage& storage) const {
    constexpr int kThreads = kProducerWarps * kWarpSize;
    const bool is_leader = threadIdx.x % kThreads == 0;
    uint32 work_index = blockIdx.x - gridDim.x;  // Relative to the end of the first wave.
    PipelineState state;
    for (WorkTile tile = get_work_tile(blockIdx.x); tile.count > 0; state.advance()) {
      const MTile m_tile = {tile.slot, tile.first, tile.count};
      InputLoader<Config, kThreads> loader(storage.inputs[0], x, schedule, m_tile);
      const auto fill_stage = [&] {
        storage.empty[state.stage].wait(state.phase - 1);
        loader.copy_next_block(state.stage);
        cp_async_commit();
        producer_commit<1>(storage, state);
      };
#pragma unroll 1
      for (int block = 1; block < Weights::kBlocks; ++block, state.advance()) fill_stage();
      // Claim late for load balance, but one K block early to hide the atomic's latency. The tiles
      // of a dense GEMM are uniform, so it uses a static round-robin schedule.
      if (is_leader) {
        work_index = schedule.sorted_pairs ? schedule.claim_work(Config::kFollowsGemm)
                                           : work_index + gridDim.x;
      }
      fill_stage();
      const uint32 stage = state.stage;
      if (is_leader) {
        storage.tiles[stage] = tile;
        storage.next_tiles[stage] = get_work_tile(gridDim.x + work_index);
      }
      this->template load_pair_indices<kThreads>(storage.rows[stage], m_tile);
      this->template copy_row_scales<kThreads>(storage.rows[stage]);
      cp_async_commit();
      named_barrier_sync<kThreads>(1);  // Makes the leader's next tile visible to all producers.
      tile = storage.next_tiles[stage];
    }
    producer_commit<0>(storage, state);
  }

  WeightTile get_weight_tile(const WorkTile& tile, int block = 0) const {
    return WeightTile(mlp, tile.slot, tile.n_tile * kConsumerWarps + get_warp_index(),
                      block * kBlockK + get_quad_lane() * kChunkSize);
  }

  // Weights are prefetched one K block ahead, also across work tiles.
  __forceinline__ void run_consumer(SharedStorage& storage) const {
    const WorkTile tile = get_work_tile(blockIdx.x);
    if (tile.count == 0) return;
    WeightTile weight_tile = get_weight_tile(tile);
    auto prefetched = weight_tile.load_next_block();
    PipelineState state;
    const int block_count = this->template get_trip_count<Weights::kBlocks>();
    for (int row_count = __shfl_sync(~0u, tile.count, 0); row_count > 0;) {
      typename Base::TileAccumulator accumulator;
      uint32 stage;
#pragma unroll 1
      for (int block = 0; block < block_count; ++block, state.advance()) {
        stage = state.stage;
        const typename WeightTile::Block weights = prefetched.wait();
        const bool is_last = block + 1 == block_count;
        if (is_last) {
          storage.full[stage].wait(state.phase);
          // With no next tile, the warp reloads this K block and discards it.
          const WorkTile& next_tile = storage.next_tiles[stage];
          const bool has_next = next_tile.count > 0;
          weight_tile =
              get_weight_tile(has_next ? next_tile : storage.tiles[stage], has_next ? 0 : block);
        }
        prefetched = weight_tile.load_next_block();
        // If this wait precedes the loads, fp16 kernels move the new scales immediately, and stall.
        storage.full[stage].wait(state.phase);
        accumulator.accumulate_block(weights, storage.inputs[stage], row_count);
        if (!is_last) storage.empty[stage].arrive();
      }
      accumulator.remove_multipliers();
      const WeightTile finished = get_weight_tile(storage.tiles[stage]);
      this->template store_output<false>(finished, finished.load_epilogue(mlp), storage.rows[stage],
                                         row_count, accumulator.fragments);
      row_count = __shfl_sync(~0u, storage.next_tiles[stage].count, 0);
      storage.empty[stage].arrive();  // The epilogue has finished reading this stage's metadata.
    }
  }

  __forceinline__ void run() const {
    extern __shared__ __align__(1024) char shared_memory[];
    SharedStorage& storage = *reinterpret_cast<SharedStorage*>(shared_memory);
    if (threadIdx.x < kStages) {
      storage.full[threadIdx.x].init(kProducerWarps * kWarpSize);
      storage.empty[threadIdx.x].init(kConsumerWarps * kWarpSize);
    }
    __syncthreads();
    pdl_wait();
    pdl_launch_dependents();
    // Warpgroups redistribute the block's initial allocation of 168 or 128 registers per thread.
    if (get_warp_index() >= kConsumerWarps) {
      if constexpr (kUsesWgmma) warpgroup_reg_dealloc<kConsumerWarps == 8 ? 40 : 32>();
      run_producer(storage);
    } else {
      if constexpr (kUsesWgmma) warpgroup_reg_alloc<kConsumerWarps == 8 ? 232 : 160>();
      run_consumer(storage);
    }
  }
};
