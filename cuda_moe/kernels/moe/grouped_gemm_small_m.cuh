// The memory-bound grouped GEMM, for few pairs per expert.
//
// Many small thread blocks balance the load under any routing. A block multiplies one M tile by
// `kWarpTiles` warp tiles, with `kSplitK` warps per warp tile. In each iteration of the multistage
// cp.async pipeline, a warp multiplies one K block while later ones are in flight.
#pragma once

#include "gemm/grouped_gemm.cuh"
#include "gemm/weight_loader.cuh"

template <class Config>
struct GroupedGemmSmallM : GroupedGemmBase<Config> {
  using Base = GroupedGemmBase<Config>;
  using Base::kFragments, Base::mlp, Base::schedule, Base::x;
  using typename Base::Stage, typename Base::Weights, typename Base::WeightTile;
  static constexpr int kSplitK = Config::kSplitK;
  static constexpr int kWarpTiles = Config::kThreads / kWarpSize / kSplitK;
  static constexpr int kLookahead = Config::kStages - 1;
  static constexpr int kIterations = ceil_div(Weights::kBlocks, kSplitK);
  static constexpr int kScaleStageIterations = Config::kScaleStageBlocks / kSplitK;
  using WarpWeightLoader = WeightLoader<WeightTile, Config>;
  // The warps that multiply a K block also copy its inputs.
  using WarpInputLoader = InputLoader<Config, kWarpTiles * kWarpSize, kSplitK>;

  struct SharedStorage {
    Stage inputs[Config::kStages][kSplitK];
    typename WarpWeightLoader::Storage weights[kWarpTiles];
    typename Base::TileRows rows;
  };
  static_assert(sizeof(SharedStorage) <= Config::kSharedBytes);

  static uint32 get_n_rank() { return threadIdx.x / kWarpSize % kWarpTiles; }
  static uint32 get_k_rank() { return threadIdx.x / kWarpSize / kWarpTiles % kSplitK; }

  static bool has_k_block(uint32 iteration) {
    return Weights::kBlocks % kSplitK ? iteration * kSplitK + get_k_rank() < Weights::kBlocks
                                      : iteration < kIterations;
  }

  static bool starts_scale_stage(uint32 iteration) {
    return kIterations > kScaleStageIterations && iteration % kScaleStageIterations == 0 &&
           iteration < kIterations;
  }

  // Reduces into the warps of K rank 0, in rank order, so that the result is deterministic.
  static void reduce_split_k(SharedStorage& storage, Accumulator (&acc)[2][kFragments]) {
    constexpr int kCount = 2 * kFragments;
    auto& partials = reinterpret_cast<float4(&)[kSplitK][kWarpTiles][kCount][kWarpSize]>(storage);
    static_assert(sizeof(partials) <= sizeof(storage.inputs) + sizeof(storage.weights));
    __syncthreads();  // Other warps may still be reading the stages that `partials` aliases.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      partials[get_k_rank()][get_n_rank()][i][get_lane_index()] = to_float4(acc[i % 2][i / 2]);
    }
    __syncthreads();
#pragma unroll
    for (int i = kCount; i < kCount * kSplitK && get_k_rank() == 0; ++i) {
      add_fragment(acc[i % 2][i / 2 % kFragments],
                   partials[i / kCount][get_n_rank()][i % kCount][get_lane_index()]);
    }
  }

  __forceinline__ void compute_tile(SharedStorage& storage, const WeightTile& weight_tile,
                                    WarpWeightLoader& weight_loader, WarpInputLoader& input_loader,
                                    int row_count) const {
    typename Base::TileAccumulator accumulator;
    // After the main loop, nothing would hide the latency of these loads.
    const auto epilogue = weight_tile.load_epilogue(mlp);
    uint32 read_stage = 0, write_stage = kLookahead;
#pragma unroll 1
    for (uint32 i = 0; i < this->template get_trip_count<kIterations>(); ++i) {
      cp_async_wait<kLookahead - 1>();
      if (kFragments > Config::kMaxMmaSyncFragments) fence_async_proxy();
      // After the barrier, this iteration's copies are visible and the previous stage has been
      // read. With a single warp tile, warps share only the scale stages.
      if (kWarpTiles > 1 || i == 0 || starts_scale_stage(i)) {
        __syncthreads();
      } else {
        __syncwarp();
      }
      const auto weights = weight_loader.read_block(i, read_stage);
      if (has_k_block(i + kLookahead)) {
        weight_loader.copy_codes(i + kLookahead, write_stage);
        input_loader.copy_next_block(write_stage);
      }
      if (starts_scale_stage(i + kLookahead)) {
        weight_loader.copy_scales((i + kLookahead) / kScaleStageIterations);
      }
      cp_async_commit();
      if (Weights::kBlocks % kSplitK == 0 || has_k_block(i)) {
        accumulator.accumulate_block(weights, storage.inputs[read_stage][get_k_rank()], row_count);
      }
      write_stage = read_stage, read_stage = read_stage == kLookahead ? 0 : read_stage + 1;
    }
    accumulator.remove_multipliers();
    if constexpr (kSplitK > 1) reduce_split_k(storage, accumulator.fragments);
    if (get_k_rank() > 0) return;
    this->template store_output<true>(weight_tile, epilogue, storage.rows, row_count,
                                      accumulator.fragments);
  }

  __forceinline__ void run() const {
    extern __shared__ __align__(1024) char shared_memory[];
    SharedStorage& storage = *reinterpret_cast<SharedStorage*>(shared_memory);
    // After another GEMM, the sort is complete, and only x depends on the previous kernel.
    if (!Config::kFollowsGemm) pdl_wait();
    pdl_launch_dependents();
    constexpr uint32 kNTiles =
        ceil_div(Base::Output::kPositions, kWarpTiles * Weights::kOutputsPerWarp);
    MTile m_tile = schedule[blockIdx.x / kNTiles];
    // Idle blocks wait too, so that completion of this kernel implies that of all earlier ones.
    if (m_tile.count == 0) return pdl_wait();
    uint32 n_tile = blockIdx.x % kNTiles;
    // Interleave the M tiles of one expert for L2 reuse, if its weights exceed L2's capacity.
    if (Config::kInterleavesTiles && m_tile.group_size > 1) {
      const uint32 index = m_tile.group_rank * kNTiles + n_tile;
      n_tile = index / m_tile.group_size;
      m_tile = schedule[blockIdx.x / kNTiles - m_tile.group_rank + index % m_tile.group_size];
    }

    WarpInputLoader input_loader(storage.inputs[0][get_k_rank()], x, schedule, m_tile,
                                 get_k_rank());
    const WeightTile weight_tile(mlp, m_tile.slot, n_tile * kWarpTiles + get_n_rank(), 0);
    WarpWeightLoader weight_loader(storage.weights[get_n_rank()], weight_tile, get_k_rank());
#pragma unroll
    for (int i = 0; i < kLookahead; ++i) {
      if (has_k_block(i)) weight_loader.copy_codes(i, i);
      if (i == 0) weight_loader.copy_scales(0);
    }
    this->template load_pair_indices<Config::kThreads>(storage.rows, m_tile);
    if (Config::kFollowsGemm) pdl_wait();
    this->template copy_row_scales<Config::kThreads>(storage.rows);
#pragma unroll
    for (int i = 0; i < kLookahead; ++i) {
      if (has_k_block(i)) input_loader.copy_next_block(i);
      cp_async_commit();
    }

    compute_tile(storage, weight_tile, weight_loader, input_loader,
                 __shfl_sync(~0u, m_tile.count, 0));
  }
};
