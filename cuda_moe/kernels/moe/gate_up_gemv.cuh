// The first kernel for few tokens: out[pair] = activation(gate(x), up(x)).
//
// A thread block computes 16 rows of one pair. Its warps split K, half of them for each projection.
// The blocks of the shared expert follow those of the routed experts.
#pragma once

#include "gemm/gemv.cuh"
#include "moe/routing.cuh"
#include "moe/top_k.cuh"

template <class Config>
struct GateUpGemv {
  using X = typename Config::X;
  using Out = typename Config::Out;
  static constexpr int kWarps = Config::kThreads / kWarpSize, kTopK = const_max(Config::kTopK, 1);

  // `Experts` has the layouts Gate and Up, Activation and kGated. Without a gate, Gate equals Up.
  template <class Experts>
  struct Problem {
    WeightMatrix<typename Experts::Gate> gate;
    WeightMatrix<typename Experts::Up> up;
    Out* out;

    static constexpr int kRows = Experts::Up::kRows, kTiles = ceil_div(kRows, kMmaRows);
  };

  const X* x;
  int64 pair_count;
  typename Config::Routing routing;
  Problem<typename Config::Experts> routed;
  Problem<typename Config::Shared> shared;

  template <class Experts>
  void compute_tile(const Problem<Experts>& problem, int slot, int token, int64 out_row,
                    int tile) const {
    constexpr int kSplitK = Experts::kGated ? kWarps / 2 : kWarps;
    const bool is_gate = get_warp_index() >= kSplitK;
    const int first_row = tile * kMmaRows;
    float row_sums[2] = {};
    const auto multiply = [&](const auto& matrix) {
      accumulate_gemv<kSplitK, kSplitTermsOf<X>>(matrix, slot, first_row, x, token, 1, row_sums);
    };
    // With equal layouts, both projections share one copy of the code.
    if constexpr (is_same_v<typename Experts::Gate, typename Experts::Up>) {
      multiply(is_gate ? problem.gate : problem.up);
    } else if (is_gate) {
      multiply(problem.gate);
    } else {
      multiply(problem.up);
    }

    __shared__ GemvReduction<kWarps> reduction;
    reduction.store_and_sync(row_sums);
    if (threadIdx.x >= kMmaRows || first_row + threadIdx.x >= problem.kRows) return;
    using Activation = typename Experts::Activation;
    const float up = reduction.sum_row(threadIdx.x, 0, kSplitK);
    const float value = Experts::kGated
                            ? apply_activation<Activation>(
                                  reduction.sum_row(threadIdx.x, kWarps - kSplitK, kSplitK), up)
                            : apply_activation<Activation>(up);
    if constexpr (is_same_v<Out, BlockScaledHalf>) {
      Out::template store<Experts::Up::kRows>(problem.out + out_row * problem.kRows,
                                              first_row + threadIdx.x, value);
    } else {
      problem.out[out_row * problem.kRows + first_row + threadIdx.x] = from_float<Out>(value);
    }
  }

  void run() const {
    // The order matters: `DownGemv` reads weights and ids before it waits for this kernel.
    pdl_wait();
    pdl_launch_dependents();
    const uint32 routed_blocks = pair_count * routed.kTiles;
    if (Config::kHasShared && blockIdx.x >= routed_blocks) {
      const uint32 block = blockIdx.x - routed_blocks, token = block / shared.kTiles;
      compute_tile(shared, 0, token, token, block % shared.kTiles);
      return;
    }
    const uint32 pair = blockIdx.x / routed.kTiles;
    const uint32 token = pair / kTopK, tile = blockIdx.x % routed.kTiles;
    routing.template prepare_pairs<false>(token, pair % kTopK + 1);
    const int slot = routing.get_slot(pair);
    if (slot < 0) return;
    compute_tile(routed, slot, token, pair, tile);
  }
};
