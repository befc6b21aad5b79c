// The arguments and the epilogue of both grouped GEMM kernels.
// out[pair] = activation(gate(x), up(x)), or one projection without an activation.
#pragma once

#include "gemm/input_loader.cuh"
#include "gemm/warp_accumulator.cuh"

template <class Config>
struct GroupedGemmBase {
  using Experts = typename Config::Experts;
  using Weights = Mlp<Experts>;
  using Stage = InputStage<Config::kTileM, Config::kSplitTerms>;
  // With `Config::Next`, the output is written as the packed input of that GEMM.
  using Output = conditional_t<is_present_v<typename Config::Next>,
                               PackedRows<typename Config::Next, Config::kSplitTerms>,
                               PlainRows<typename Config::Out, Weights::kRows>>;
  using WeightTile = WarpTile<Experts, Output>;
  using TileAccumulator = WarpAccumulator<Config, typename WeightTile::Block>;
  static constexpr int kFragments = TileAccumulator::kFragments;

  PackedRows<Experts, Config::kSplitTerms> x;
  const float* row_scales;  // What `PackInput` divided each row by, if `Config::kHasRowScales`.
  TileSchedule<Config::kTileM> schedule;
  Weights mlp;
  Output out;

  // The trip count of the main loop. A count of 1 must be opaque: without the loop, the compiler
  // gives equal accumulators one register, and then miscompiles wgmma.
  template <int Count>
  int get_trip_count() const {
    return Count > 1 ? Count : 1 + (schedule.max_tiles < 0);
  }

  // An M tile's rows in shared memory. Entries past the tile's count are valid too.
  struct alignas(16) TileRows {
    int pairs[Config::kTileM];
    float scales[Config::kHasRowScales ? Config::kTileM : 1];
  };

  template <int Threads, class Visitor>
  static void for_each_thread_row(Visitor visit) {
#pragma unroll
    for (int first = 0; first < Config::kTileM; first += Threads) {
      if (const int row = first + threadIdx.x % Threads; row < Config::kTileM) visit(row);
    }
  }

  template <int Threads>
  void load_pair_indices(TileRows& rows, const MTile& tile) const {
    for_each_thread_row<Threads>([&](int i) { rows.pairs[i] = schedule.get_pair(tile, i); });
  }

  template <int Threads>
  void copy_row_scales(TileRows& rows) const {
    if (!Config::kHasRowScales) return;
    for_each_thread_row<Threads>([&](int i) {
      const uint32 pair = rows.pairs[i];
      cp_async<4>(to_shared_address(rows.scales + i), row_scales + pair / Config::kPairsPerRow);
    });
  }

  template <bool EvictLast>
  __forceinline__ void store_output(const WeightTile& weight_tile,
                                    const typename WeightTile::Epilogue& epilogue,
                                    const TileRows& rows, int row_count,
                                    Accumulator (&acc)[2][kFragments]) const {
    const auto get_row = [](int i) { return i / 2 * kMmaColumns + 2 * get_quad_lane() + i % 2; };
    // A separate loop, because loads cannot be hoisted above the stores.
#pragma unroll
    for (int i = 0; i < 2 * kFragments && Config::kHasRowScales; ++i) {
      const float scale = rows.scales[get_row(i)];
#pragma unroll
      for (int j = 0; j < 4; ++j) acc[j / 2][i / 2][j % 2][i % 2] *= scale;
    }
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      if (i % 4 == 0 && i / 2 * kMmaColumns >= row_count) return;
      const int pair = rows.pairs[get_row(i)];
      float outputs[Weights::kOutputsPerLane];
      epilogue.apply(acc[0][i / 2], acc[1][i / 2], i % 2, outputs);
      if (get_row(i) < row_count) {
        out.template store<EvictLast>(pair, weight_tile.position, outputs);
      }
    }
  }
};
