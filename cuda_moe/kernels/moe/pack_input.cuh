// Converts row-major activations to `PackedRows`, with one block per row and one thread per chunk.
#pragma once

#include "gemm/rows.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct PackInput {
  using X = typename Config::X;
  using Output = PackedRows<typename Config::Experts, Config::kSplitTerms>;
  static constexpr int kThreads = Config::kThreads, kSplitTerms = Config::kSplitTerms;

  const X* x;
  Output out;
  float* row_scales;

  // Returns the power of two that fits the row into fp16's range, and stores its reciprocal.
  float compute_normalizer() const {
    __shared__ uint32 warp_maxima[kThreads / kWarpSize];
    constexpr int kCount = 16 / sizeof(X);
    float amax = 0;
#pragma unroll 8
    for (int first = 0; first < Output::kWidth; first += kThreads * kCount) {
      const auto values =
          load_vector<kCount, Output::kWidth>(x, blockIdx.x, first + threadIdx.x * kCount);
#pragma unroll
      for (int i = 0; i < kCount; ++i) amax = fmaxf(amax, fabsf(values[i]));
    }
    uint32 amax_bits = __float_as_uint(amax);  // Non-negative floats order like their bits.
    amax_bits = __reduce_max_sync(~0u, amax_bits);
    if (get_lane_index() == 0) warp_maxima[get_warp_index()] = amax_bits;
    __syncthreads();
    for (uint32 other : warp_maxima) amax_bits = max(amax_bits, other);
    const float normalizer = get_fp16_normalizer(__uint_as_float(amax_bits));
    if (threadIdx.x == 0) row_scales[blockIdx.x] = invert_power_of_two(normalizer);
    return normalizer;
  }

  template <class Values>
  static auto pack_register(const Values& values, int j, float normalizer) {
    const int low = get_low_code_index<Output::kPairStride>(j), high = low + Output::kPairStride;
    if constexpr (Config::kUsesFp16) {
      return to_half2(values[low] * normalizer, values[high] * normalizer);
    } else {
      return values.words.template split_elements<X, kSplitTerms>(low, high);
    }
  }

  // A quad transposes its K block through shared memory, so that its stores fill whole sectors.
  void pack_chunk(int column, float normalizer) const {
    constexpr int kVectors = kChunkSize / 2;
    __shared__ uint4 blocks[kSplitTerms][kThreads / 4][kVectors + 1];  // +1 avoids bank conflicts.
    const auto values = load_vector<kChunkSize, Output::kWidth>(x, blockIdx.x, column);
    __syncwarp();  // The previous call may still be reading `blocks`.
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      const auto packed = pack_register(values, j, normalizer);
#pragma unroll
      for (int t = 0; t < kSplitTerms; ++t) {
        reinterpret_cast<uint32*>(&blocks[t][threadIdx.x / 4][j])[get_quad_lane()] = packed.term[t];
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * kSplitTerms && column < Output::kPositions; ++i) {
      const int vector = i % 4 * 4 + get_quad_lane();
      uint32* dst =
          out.offset_by(column / kBlockK * kBlockK + 8 * vector).get_pointer(blockIdx.x, i / 4);
      *reinterpret_cast<uint4*>(dst) = blocks[i / 4][threadIdx.x / 4][vector];
    }
  }

  // This kernel overlaps with a preceding sort, on which it does not depend. The
  // final wait only makes the next kernel's `pdl_wait` cover both.
  void run() const {
    pdl_launch_dependents();
    if (!Config::kFollowsSort) pdl_wait();
    float normalizer = 1;
    if constexpr (Config::kHasRowScales) normalizer = compute_normalizer();
    for (int first = 0; first < Output::kPositions; first += kThreads * kChunkSize) {
      pack_chunk(first + threadIdx.x * kChunkSize, normalizer);
    }
    if (blockIdx.x == 0) pdl_wait();
  }
};
