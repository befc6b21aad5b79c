// The unit of work of the attention kernels: several query rows that share one KV head.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/tensor_view.h"

namespace moe_core::cpu {

inline constexpr int kPromptQueries = 96, kDecodeQueries = 16;
inline constexpr int kDecodeKeys = 256;  // The most keys in a tile of `attend_decode`.
inline constexpr int kKeyBlock = 64;     // Keys that are converted to fp32 together.

struct KeyRange {
  int first, end;

  KeyRange intersect(KeyRange other) const {
    return {std::max(first, other.first), std::min(end, other.end)};
  }
  int size() const { return end - first; }
};

struct Query {
  FloatPointer q;
  KeyRange keys;  // The keys outside this range are not visible.
  // If it is not null, mask[mask_offset + j * mask_stride] applies to key j.
  const TensorView* mask = nullptr;
  ptrdiff_t mask_offset = 0, mask_stride = 0;
};

// The smallest range that contains the keys of all `queries`.
inline KeyRange get_key_span(std::span<const Query> queries) {
  KeyRange span{INT32_MAX, 0};
  for (const Query& query : queries) {
    if (query.keys.size() <= 0) continue;
    span = {std::min(span.first, query.keys.first), std::max(span.end, query.keys.end)};
  }
  return {std::min(span.first, span.end), span.end};
}

// The stride of heads in fp32. The extra cache line prevents set conflicts, and holds a query's
// SoftmaxState.
constexpr int get_padded_head_size(int size) { return (size + 63) / 64 * 64 + 16; }

// The keys or the values of one head.
struct HeadRows {
  FloatPointer data;
  ptrdiff_t stride;  // In elements.
  int size;

  FloatPointer operator[](int row) const { return data + row * stride; }
  int get_padded_size() const { return get_padded_head_size(size); }
};

struct AttentionTile {
  std::span<const Query> queries;
  HeadRows k, v;
  KeyRange keys;  // Only these keys are read.
  float scale;
  float* scratch;  // get_scratch_size() floats, aligned to a cache line.
  float* results;  // For each query, v.get_padded_size() floats: see SoftmaxState.

  size_t get_scratch_size() const {
    const size_t row_size = k.get_padded_size() + v.get_padded_size();
    return (kKeyBlock + kPromptQueries) * row_size + kDecodeQueries * kDecodeKeys;
  }
};

// A query's result is the sum over keys of exp(score - peak) * value, and ends with this state.
struct SoftmaxState {
  float peak;  // The largest score, or the lowest finite float if no key is visible.
  float sum;   // Of exp(score - peak).
};

inline SoftmaxState& get_softmax_state(float* result, int value_size) {
  return *reinterpret_cast<SoftmaxState*>(result + get_padded_head_size(value_size) - 16);
}

}  // namespace moe_core::cpu
