// The second kernel for few tokens: out[token] = sum(scores[pair] * down(hidden[pair])), plus the
// shared expert and the residual.
//
// A thread block computes 16 outputs of one token. Its warps split the work items, each of which is
// one K slice of one pair.
#pragma once

#include "gemm/gemv.cuh"
#include "moe/routing.cuh"
#include "moe/top_k.cuh"

template <class Config>
struct DownGemv {
  using Hidden = typename Config::Hidden;
  using Down = typename Config::Down;
  using Slice = GemvSlice<Down>;
  static constexpr int kWarps = Config::kThreads / kWarpSize, kWidth = Down::kRows;
  static constexpr int kSlices = Slice::kSlicesPerRow, kItems = Config::kTopK * kSlices;
  static constexpr int kDepth = Config::kPrefetchDepth;

  typename Config::Routing routing;
  const typename Config::Score* scores;
  WeightMatrix<Down> down;
  const Hidden* hidden;
  WeightMatrix<typename Config::SharedDown> shared_down;
  const Hidden* shared_hidden;
  const typename Config::X* x;
  const typename Config::SharedGate* shared_gate;
  const typename Config::Residual* residual;
  typename Config::Out* out;

  struct WorkItem {
    int pair, slice, slot;
    float score;
    Slice weights;
  };

  int get_slot(int index, int token) const {
    return index < kItems ? routing.get_slot(token * Config::kTopK + uint32(index) / kSlices) : -1;
  }

  void load_item(WorkItem& item, int slot, uint32 index, int token, int row) const {
    item.slot = slot;
    item.pair = token * Config::kTopK + index / kSlices;
    item.slice = index % kSlices;
    if (slot < 0) return;
    item.score = routing.get_score(scores, item.pair);
    item.weights.load(down, slot, row, item.slice);
  }

  // A software pipeline: each item is reloaded right after its use, while the others multiply.
  void accumulate_items(WorkItem (&items)[kDepth], int token, int row, float (&row_sums)[2]) const {
    constexpr int kItemsPerIteration = kWarps * kDepth;
    constexpr bool kPreloadsInputs = kItems <= kItemsPerIteration && kDepth <= 2;
    const auto load_input = [&](const WorkItem& item) {
      return Slice::load_input(hidden, item.slot < 0 ? 0 : item.pair, item.slice);
    };
#pragma unroll 1
    for (int first = 0; first < kItems; first += kItemsPerIteration) {
      decltype(load_input(items[0])) inputs[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth && kPreloadsInputs; ++i) inputs[i] = load_input(items[i]);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        WorkItem& item = items[i];
        const int next_index = first + kItemsPerIteration + i * kWarps + get_warp_index();
        const int next_slot = kItems > kItemsPerIteration ? get_slot(next_index, token) : -1;
        if (!kPreloadsInputs) inputs[i] = load_input(item);
        scheduling_barrier();
        if (item.slot >= 0) {
          item.weights.template accumulate<Hidden, Config::kSplitTerms>(inputs[i], item.score,
                                                                        row_sums);
        }
        if (kItems > kItemsPerIteration) load_item(item, next_slot, next_index, token, row);
      }
    }
  }

  void run() const {
    constexpr int kTiles = ceil_div(kWidth, kMmaRows);
    const int token = blockIdx.x / kTiles, row = blockIdx.x % kTiles * kMmaRows;
    float row_sums[2] = {};
    WorkItem items[kDepth];
    // Only the hidden activations come from the previous kernel. All other inputs were complete
    // before it started, so the first items' weights load while it is still running.
    routing.template prepare_pairs<true>(token, Config::kTopK);
    int slots[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) slots[i] = get_slot(i * kWarps + get_warp_index(), token);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      load_item(items[i], slots[i], i * kWarps + get_warp_index(), token, row);
    }
    if (Config::kHasShared) shared_down.template prefetch_rows<kMmaRows, Config::kThreads>(0, row);
    const float shared_score = compute_shared_gate<kWidth, Config::kThreads>(x, shared_gate, token);
    const bool has_output = threadIdx.x < kMmaRows && row + threadIdx.x < kWidth;
    const int64 index = int64(token) * kWidth + row + threadIdx.x;
    RawScalar<typename Config::Residual> addend;
    if (has_output) addend.load(reinterpret_cast<const char*>(residual + index), 0);
    pdl_wait();
    pdl_launch_dependents();
    accumulate_items(items, token, row, row_sums);
    if constexpr (Config::kHasShared) {
      accumulate_gemv<kWarps, Config::kSplitTerms>(shared_down, 0, row, shared_hidden, token,
                                                   shared_score, row_sums);
    }

    __shared__ GemvReduction<kWarps> reduction;
    reduction.store_and_sync(row_sums);
    if (!has_output) return;
    const float sum = reduction.sum_row(threadIdx.x, 0, kWarps);
    out[index] = from_float<typename Config::Out>(sum + addend.value_or(kNoBias));
  }
};
