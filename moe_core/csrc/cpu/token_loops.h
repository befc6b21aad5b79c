// Chunked iteration over tokens, and weighted sums of rows.
#pragma once

#include <algorithm>

#include "cpu/grouped_gemm.h"
#include "cpu/thread_pool.h"

namespace moe_core::cpu {

struct Range {
  size_t first;
  int count;

  Range to_pairs(int top_k) const { return {first * top_k, count * top_k}; }
};

constexpr size_t kMaxChunkTokens = 8192;

// Splits the tokens into chunks, which bounds the scratch memory.
template <class Body>
void for_each_chunk(size_t token_count, size_t floats_per_token, const Body& body,
                    size_t max_tokens = kMaxChunkTokens) {
  constexpr size_t kScratchFloats = 32 << 20;
  const size_t chunk_size =
      std::clamp<size_t>(kScratchFloats / (floats_per_token + 1), 1, max_tokens);
  for (size_t first = 0; first < token_count; first += chunk_size) {
    body(Range{first, static_cast<int>(std::min(chunk_size, token_count - first))});
  }
}

// A dense GEMM gains nothing from chunks larger than one M tile per thread, and scratch that
// exceeds the allocator's cache causes page faults on every call.
template <class Body>
void for_each_dense_chunk(size_t token_count, size_t floats_per_token, const Body& body) {
  constexpr size_t kCachedFloats = 2 << 20;
  const size_t tokens_per_wave = kTileTokens * get_thread_count();
  const size_t wave_count =
      std::max<size_t>(1, kCachedFloats / (tokens_per_wave * (floats_per_token + 1)));
  for_each_chunk(token_count, floats_per_token, body,
                 std::min(wave_count * tokens_per_wave, kMaxChunkTokens));
}

inline OutputRows get_output_rows(const TensorView& out, size_t first_row) {
  const size_t width = out.shape(-1);
  return {out.data + first_row * width * out.itemsize(), out.type, width};
}

inline OutputRows get_output_rows(const ScratchRows& scratch) {
  return {reinterpret_cast<char*>(scratch[0]), ScalarType::Float32, scratch.stride()};
}

inline FloatPointer get_token_rows(const TensorView& x, Range tokens) {
  return get_float_pointer(x, tokens.first * x.shape(-1));
}

// for_each_term(add) calls add(row, factor) for each term of a weighted sum. This computes the sum
// in column blocks and calls consume(sum, first_column, count) for each.
template <class ForEachTerm, class Consume>
void sum_in_blocks(const KernelTable& kernels, int width, const ForEachTerm& for_each_term,
                   const Consume& consume) {
  constexpr int kBlockSize = 2048;
  for (int first = 0; first < width; first += kBlockSize) {
    const int count = std::min(kBlockSize, width - first);
    alignas(64) float sum[kBlockSize];
    std::fill_n(sum, std::min(kBlockSize, count + kRowMultiple), 0.0f);
    for_each_term([&](FloatPointer term, float factor) {
      kernels.add_scaled(term + first, factor, count, sum);
    });
    consume(sum, first, count);
  }
}

inline void store_floats(const KernelTable& kernels, const float* values, int count,
                         const TensorView& out, size_t offset) {
  kernels.store_row(values, count, out.type, out.data + offset * out.itemsize());
}

// Stores that weighted sum in row `row` of `out`.
template <class ForEachTerm>
void store_weighted_sum(const KernelTable& kernels, const TensorView& out, size_t row,
                        const ForEachTerm& for_each_term) {
  const size_t width = out.shape(-1);
  sum_in_blocks(kernels, width, for_each_term, [&](const float* sum, int first, int count) {
    store_floats(kernels, sum, count, out, row * width + first);
  });
}

}  // namespace moe_core::cpu
