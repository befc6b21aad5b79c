// Copies each sequence's snapshot after `keep` tokens. A block copies one range of one sequence, in
// the widest vectors that the alignment allows.
#pragma once

#include "ptx/sync.cuh"

template <class Config>
struct DeltaRollback {
  using Vector = typename Config::Vector;
  static constexpr int kThreads = Config::kThreads, kDepth = Config::kPrefetchDepth;

  const char *initial, *snapshots;
  int64 initial_stride, sequence_stride, token_stride;  // In bytes.
  const typename Config::Count* keep;
  int64 token_count, vector_count, blocks_per_sequence;
  Vector* out;

  void run() const {
    const int64 sequence = blockIdx.x / uint32(blocks_per_sequence);
    const int64 first =
        int64(blockIdx.x % uint32(blocks_per_sequence)) * kThreads * kDepth + threadIdx.x;
    pdl_wait();
    pdl_launch_dependents();
    const int64 count = keep[sequence] > 0 ? min(uint64(keep[sequence]), uint64(token_count)) : 0;
    const Vector* src = reinterpret_cast<const Vector*>(
        count ? snapshots + sequence * sequence_stride + (count - 1) * token_stride
              : initial + sequence * initial_stride);
    Vector buffer[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (first + i * kThreads < vector_count) buffer[i] = src[first + i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (first + i * kThreads < vector_count) {
        out[sequence * vector_count + first + i * kThreads] = buffer[i];
      }
    }
  }
};
