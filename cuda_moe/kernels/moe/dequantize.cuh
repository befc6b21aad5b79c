// Dequantizes weights. Each thread decodes one chunk. Its warp then transposes the chunks
// through shared memory, so that stores are coalesced.
#pragma once

#include "common/row_vector.cuh"
#include "common/warp.cuh"
#include "gemm/weight_iterator.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct Dequantize {
  using Layout = typename Config::Layout;
  static constexpr int kChunksPerRow = ceil_div(Layout::kColumns, kChunkSize);
  using Out = typename Config::Out;
  static constexpr int kVectorLength = 16 / sizeof(Out),
                       kVectorsPerChunk = kChunkSize / kVectorLength;
  struct alignas(16) Vector : RowVector<Out, kVectorLength, Layout::kColumns> {};

  WeightMatrix<Layout> matrix;
  int64 chunk_count;
  Out* out;

  void decode_chunk(int64 index, Vector* vectors) const {
    const int64 row = index / kChunksPerRow;
    const int slot = row / Layout::kRows;
    const WeightIterator<Layout> iterator(matrix, slot, row % Layout::kRows,
                                          index % kChunksPerRow * kChunkSize);
    const auto chunk = PendingChunk<kChunkSize, Layout>(iterator, 0).wait();
    const float scale = matrix.load_global_scale(slot);
#pragma unroll
    for (int i = 0; i < kVectorsPerChunk; ++i) {
      float values[kVectorLength];
#pragma unroll
      for (int j = 0; j < kVectorLength; j += 2) {
        const float2 pair = chunk.dequantize_fp32((i * kVectorLength + j) / 2);
        values[j] = pair.x * scale, values[j + 1] = pair.y * scale;
      }
      vectors[i].pack(values);
    }
  }

  void run() const {
    __shared__ Vector decoded[Config::kThreads][kVectorsPerChunk + 1];  // +1 avoids bank conflicts.
    const int64 first = int64(blockIdx.x) * Config::kThreads;
    pdl_wait();
    pdl_launch_dependents();
    if (first + threadIdx.x < chunk_count) decode_chunk(first + threadIdx.x, decoded[threadIdx.x]);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWarpSize; i += kWarpSize / kVectorsPerChunk) {
      const int thread = get_warp_index() * kWarpSize + i + get_lane_index() / kVectorsPerChunk;
      const int vector = get_lane_index() % kVectorsPerChunk;
      const int64 index = first + thread;
      if (index >= chunk_count) return;
      const Vector loaded = decoded[thread][vector];
      loaded.store(out + index / kChunksPerRow * Layout::kColumns,
                   index % kChunksPerRow * kChunkSize + vector * kVectorLength);
    }
  }
};
