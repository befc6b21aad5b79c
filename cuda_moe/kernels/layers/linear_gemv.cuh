// A dense layer for few tokens: out = residual + scale * (W @ rms_norm(x) + bias).
//
// A thread block computes `kTiles` tiles of one token, and a tile's warps split K. Every block
// needs the whole row of x, so each normalizes it for itself, into shared memory.
#pragma once

#include "common/arrays.cuh"
#include "gemm/gemv.cuh"
#include "layers/rms_norm.cuh"

template <class Config>
struct LinearGemv {
  using X = typename Config::X;
  using Layout = typename Config::Layout;
  using Slice = GemvSlice<Layout, Config::kTileRows>;
  static constexpr int kWarps = Config::kThreads / kWarpSize, kColumns = Layout::kColumns;
  static constexpr int kSplitK = kWarps / Config::kTiles, kTileRows = Config::kTileRows;
  static constexpr int kBlockRows = Config::kTiles * kTileRows;
  static constexpr int kDepth = Config::kPrefetchDepth, kSlices = Slice::kSlicesPerRow;
  static constexpr bool kNormalizes = is_present_v<typename Config::NormWeight>;

  const X* x;
  int64 token_count;
  const typename Config::NormWeight* norm_weight;
  float64 eps;
  typename Config::Normalized*
      normalized;  // An optional copy of the norm's output, for later kernels.
  WeightMatrix<Layout> matrix;
  const typename Config::Residual* residual;
  float64 scale;
  typename Config::Out* out;

  // Returns the row that the weights multiply.
  const X* prepare_input(int64 token, bool is_first_block) const {
    const X* row = x + token * kColumns;
    if constexpr (!kNormalizes) {
      return row;
    } else {
      __shared__ __align__(16) X shared_row[kColumns];
      normalize_row<kColumns, Config::kThreads>(
          row, norm_weight, eps, [&](int column, const auto& values) {
            store_vector<kColumns>(shared_row, 0, column, values);
            // A compile-time test: ptxas misschedules the selection of a null pointer here.
            if constexpr (is_present_v<typename Config::Normalized>) {
              if (is_first_block) store_vector<kColumns>(normalized, token, column, values);
            }
          });
      __syncthreads();
      return shared_row;
    }
  }

  void run() const {
    // Tokens vary fastest, so that they share the weights in L2.
    const uint32 token = blockIdx.x % uint32(token_count);
    const int first_row = blockIdx.x / uint32(token_count) * kBlockRows;
    const int k_rank = get_warp_index() % kSplitK;
    // A tile past the end repeats the first one. Its results are not stored.
    int tile_row = first_row + get_warp_index() / kSplitK * kTileRows;
    if (Layout::kRows % kBlockRows && tile_row >= Layout::kRows) tile_row = first_row;
    Slice slices[kDepth];
    const auto load_slice = [&](int first, int i) {
      const int slice = first + i * kSplitK + k_rank;
      if (slice < kSlices) slices[i].load(matrix, 0, tile_row, slice);
    };
    const auto load_first_slices = [&] {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) load_slice(0, i);
    };
    // Only the caller knows whether the previous kernel may be writing the weights.
    if (Config::kHasConstantWeights) load_first_slices();
    prefetch_norm_weight<kColumns>(norm_weight);
    const int row = first_row + threadIdx.x;
    const bool has_output = threadIdx.x < kBlockRows && row < Layout::kRows;
    const int64 index = int64(token) * Layout::kRows + row;
    pdl_wait();
    pdl_launch_dependents();
    if (!Config::kHasConstantWeights) load_first_slices();
    RawScalar<typename Config::Residual> addend;
    if (has_output) addend.load(reinterpret_cast<const char*>(residual + index), 0);
    const X* input = prepare_input(token, first_row == 0);
    float row_sums[2] = {};
#pragma unroll 1
    for (int first = 0; first < kSlices; first += kSplitK * kDepth) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int slice = first + i * kSplitK + k_rank;
        if (slice >= kSlices) break;
        constexpr CacheHint kHint = kNormalizes ? CacheHint::shared_memory : CacheHint::none;
        const auto values = Slice::template load_input<kHint>(input, 0, slice);
        scheduling_barrier();
        slices[i].template accumulate<X, kSplitTermsOf<X>>(values, 1, row_sums);
        if (kSlices > kSplitK * kDepth) load_slice(first + kSplitK * kDepth, i);
      }
    }

    __shared__ GemvReduction<kWarps> reduction;
    reduction.store_and_sync(row_sums);
    if (!has_output) return;
    const float sum =
        reduction.sum_row(threadIdx.x % kTileRows, threadIdx.x / kTileRows * kSplitK, kSplitK);
    out[index] = from_float<typename Config::Out>(sum * float(scale) + addend.value_or(kNoBias));
  }
};
