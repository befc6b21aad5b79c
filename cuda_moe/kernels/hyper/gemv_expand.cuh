// A GEMV with the expansion as its epilogue. A block computes 16 columns of one token, and its
// warps split K. Each of its first threads then computes one element of one stream.
#pragma once

#include "gemm/gemv.cuh"
#include "hyper/expansion.cuh"

template <class Config>
struct HyperGemvExpand {
  using X = typename Config::X;
  using Layout = typename Config::Layout;
  using Matrix = WeightMatrix<Layout>;
  static constexpr int kWarps = Config::kThreads / kWarpSize;
  static constexpr int kWidth = Config::kWidth, kStreams = Config::kStreams;
  static_assert(Config::kThreads >= kMmaRows * kStreams);

  Expansion<Config> expansion;
  const X* x;
  Matrix matrix;
  X* gemm_output;

  template <int RowBytes>
  static void prefetch_sectors(const char* rows, Strides strides, int first_row) {
    constexpr int kSectorBytes = 32, kSectors = ceil_div(RowBytes, kSectorBytes);
    for (int i = threadIdx.x; i < kMmaRows * kSectors; i += Config::kThreads) {
      const int row = Matrix::clamp_row(first_row + i / kSectors);
      prefetch_l2(rows + row * strides.row + i % kSectors * kSectorBytes);
    }
  }

  template <class T, int Count>
  static void prefetch_scales(const char* rows, Strides strides, int first_row) {
    if constexpr (is_present_v<T>) {
      prefetch_sectors<Count * sizeof(T)>(rows, strides, first_row);
    }
  }

  void run() const {
    constexpr int kTiles = ceil_div(kWidth, kMmaRows);
    const int64 token = blockIdx.x / kTiles;
    const int first_row = blockIdx.x % kTiles * kMmaRows, stream = threadIdx.x / kMmaRows;
    const int column = first_row + threadIdx.x % kMmaRows;
    const bool has_output = stream < kStreams && column < kWidth;
    if (has_output) expansion.prefetch_inputs(token, column);
    prefetch_sectors<Matrix::kRowBytes>(matrix.weight, Layout::kWeightStrides, first_row);
    prefetch_scales<typename Matrix::Scale, Matrix::kGroupsPerRow>(
        matrix.scales, Layout::kScaleStrides, first_row);
    prefetch_scales<typename Matrix::Offset, Matrix::kOffsetsPerRow>(
        matrix.offsets, Layout::kOffsetStrides, first_row);
    pdl_wait();
    pdl_launch_dependents();

    typename Expansion<Config>::Coefficients coefficients;
    float streams[kStreams], addend;
    if (has_output) {
      coefficients = expansion.load_coefficients(token, stream);
      addend = load_optional(expansion.add, token * kWidth + column, -0.0f);
#pragma unroll
      for (int i = 0; i < kStreams; ++i) {
        streams[i] = to_float(expansion.streams[expansion.get_row_offset(token, i) + column]);
      }
    }
    float row_sums[2] = {};
    accumulate_gemv<kWarps, kSplitTermsOf<X>>(matrix, 0, first_row, x, token, 1, row_sums);
    __shared__ GemvReduction<kWarps> reduction;
    reduction.store_and_sync(row_sums);
    if (!has_output) return;

    const float sum = reduction.sum_row(threadIdx.x % kMmaRows, 0, kWarps);
    const float value = coefficients.apply(sum + addend, [&](int i) { return streams[i]; });
    expansion.expanded[expansion.get_row_offset(token, stream) + column] =
        from_float<typename Config::Stream>(value);
    if (stream == 0) gemm_output[token * kWidth + column] = from_float<X>(sum);
  }
};
