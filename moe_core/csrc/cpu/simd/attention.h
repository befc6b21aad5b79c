// The attention kernels. Scores, weights and sums are fp32.
#pragma once

#include <algorithm>
#include <limits>
#include <numbers>

#include "cpu/attention_tile.h"
#include "cpu/simd/conversions.h"

namespace moe_core::cpu {
namespace {

constexpr float kHiddenScore = -std::numeric_limits<float>::infinity();
constexpr float kInitialPeak = std::numeric_limits<float>::lowest();

// A NaN in `score` is ignored here, and propagates through compute_weight.
MOE_INLINE inline F32 raise_peak(F32 peak, F32 score) { return score > peak ? score : peak; }

// e^z = 2^n 2^r, for z <= 0. Adding kBias rounds to an integer and leaves n's biased exponent in
// the low bits. Negligible weights become zero, so that no product is subnormal.
MOE_INLINE inline F32 compute_weight(F32 z) {
  constexpr float kBias = 0x1.8p23f + 127;
  // (ln 2)^i / i!, from i = 5 down.
  constexpr float kTaylor[] = {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f,
                               2.40226507e-1f, 6.93147181e-1f, 1};
  const F32 log2e = splat(std::numbers::log2e_v<float>);
  const F32 rounded = fma(z, log2e, splat(kBias)), r = fma(z, log2e, kBias - rounded);
  F32 series = splat(1.54035304e-4f);
  static_for<6>([&](auto i) MOE_INLINE { series = fma(series, r, splat(kTaylor[i])); });
  return z < -60 ? F32{} : series * (F32)((U32)rounded << 23);
}

MOE_INLINE inline float reduce_peak(F32 peaks) {
  float peak = kInitialPeak;
  for (int lane = 0; lane < kLanes; ++lane) peak = std::max<float>(peak, peaks[lane]);
  return peak;
}

float compute_logsumexp(FloatPointer source, int count) {
  const auto load_scores = [&](int first) {
    const I32 indices = make_vector<int32_t>([](int lane) { return lane; }) + first;
    return indices < count ? load_floats(source, first, count) : splat(kHiddenScore);
  };
  F32 peaks = splat(kInitialPeak), sums{};
  for (int i = 0; i < count; i += kLanes) peaks = raise_peak(peaks, load_scores(i));
  const float peak = reduce_peak(peaks);
  if (peak == -kHiddenScore) return peak;
  for (int i = 0; i < count; i += kLanes) sums += compute_weight(load_scores(i) - peak);
  return peak + __builtin_logf(reduce_sum4(sums, sums, sums, sums)[0]);
}

// Converts rows [first, first + count) to fp32, zero-padded to a whole vector.
void stage_rows(const HeadRows& rows, int first, int count, float* staged) {
  dispatch_float_type(rows.data.type, [&, size = rows.size](auto type) {
    constexpr int kBytes = get_byte_size(type);
    for (int j = 0; j < count; ++j, staged += rows.get_padded_size()) {
      const char* source = rows[first + j].data;
      int d = 0;
      for (; d + kLanes <= size; d += kLanes)
        store(staged + d, load_as_fp32<type>(source + d * kBytes));
      if (d < size) store(staged + d, load_as_fp32<type>(source + d * kBytes, size - d));
    }
  });
}

// scores[j * stride] belongs to key keys.first + j.
void apply_mask(const Query& query, KeyRange keys, float* scores, int stride) {
  const TensorView& mask = *query.mask;
  for (int key = keys.first; key < keys.end; ++key, scores += stride) {
    const size_t offset = query.mask_offset + key * query.mask_stride;
    if (mask.type != ScalarType::Uint8) {
      *scores += load_float(mask, offset);
    } else if (!load_element<uint8_t>(mask, offset)) {
      *scores = kHiddenScore;
    }
  }
}

// Prompts: each lane is one query, so the softmax needs no horizontal reduction, and neither the
// keys nor the values are transposed. A panel is a matrix with one column per query.
constexpr int kQueryVectors = 3, kPanelQueries = kQueryVectors * kLanes;
constexpr int kProductRows = kRegisterCount / 4;
using QueryRow = F32[kQueryVectors];

// c[i] = factors * c[i] + the sum over j < depth of a[i * row_stride + j * depth_stride] * b[j],
// for row_count rounded up to kProductRows. Null `factors` overwrite c. The accumulators, one row
// of b and one broadcast fill the register file.
MOE_INLINE inline void multiply_query_panel(const float* a, ptrdiff_t row_stride,
                                            ptrdiff_t depth_stride, const QueryRow* b, int depth,
                                            const F32* factors, QueryRow* c, int row_count) {
  for (int i = 0; i < row_count; i += kProductRows) {
    F32 sums[kProductRows][kQueryVectors];
    const auto for_each_sum = [&](auto body) MOE_INLINE {
      static_for<kProductRows * kQueryVectors>(
          [&](auto n) MOE_INLINE { body(n / kQueryVectors, n % kQueryVectors); });
    };
    for_each_sum([&](int r, int v)
                     MOE_INLINE { sums[r][v] = factors ? c[i + r][v] * factors[v] : F32{}; });
    const float* column = a + i * row_stride;
    for (int j = 0; j < depth; ++j, column += depth_stride) {
      const QueryRow row = {pin_to_register(b[j][0]), pin_to_register(b[j][1]),
                            pin_to_register(b[j][2])};
      for_each_sum([&](int r, int v) MOE_INLINE {
        sums[r][v] = fma(splat(column[r * row_stride]), row[v], sums[r][v]);
      });
    }
    for_each_sum([&](int r, int v) MOE_INLINE { c[i + r][v] = sums[r][v]; });
  }
}

// The online softmax of kPanelQueries queries.
struct QueryPanel {
  std::span<const Query> queries;
  KeyRange any_keys, common_keys;  // Those in the range of some query, and of every query.
  QueryRow *q, *out;
  QueryRow peaks, sums;

  void initialize(const AttentionTile& tile, int first_query, QueryRow* storage, float* row) {
    queries = tile.queries.subspan(first_query);
    queries = queries.first(std::min<size_t>(kPanelQueries, queries.size()));
    common_keys = any_keys = get_key_span(queries);
    q = storage;
    out = q + tile.k.size;
    std::memset(q, 0, (tile.k.size + tile.v.size + kProductRows) * sizeof(QueryRow));
    for (size_t i = 0; i < queries.size(); ++i) {
      common_keys = common_keys.intersect(queries[i].keys);
      stage_rows({queries[i].q, 0, tile.k.size}, 0, 1, row);
      for (int d = 0; d < tile.k.size; ++d)
        get_column(q, i)[d * kPanelQueries] = row[d] * tile.scale;
    }
    std::fill_n(peaks, kQueryVectors, splat(kInitialPeak));
    std::fill_n(sums, kQueryVectors, F32{});
  }

  // `k` and `v` are the staged rows of `keys`.
  void attend(const AttentionTile& tile, KeyRange keys, const float* k, const float* v) {
    QueryRow scores[kKeyBlock + kProductRows], factors;
    const int count = keys.size();
    multiply_query_panel(k, tile.k.get_padded_size(), 1, q, tile.k.size, nullptr, scores, count);
    hide_scores(keys, scores);
    for (int n = 0; n < kQueryVectors; ++n) {
      F32 peak = peaks[n], sum{};
      for (int j = 0; j < count; ++j) peak = raise_peak(peak, scores[j][n]);
      for (int j = 0; j < count; ++j) sum += scores[j][n] = compute_weight(scores[j][n] - peak);
      factors[n] = compute_weight(peaks[n] - peak);
      sums[n] = fma(sums[n], factors[n], sum);
      peaks[n] = peak;
    }
    multiply_query_panel(v, 1, tile.v.get_padded_size(), scores, count, factors, out, tile.v.size);
  }

  void hide_scores(KeyRange keys, QueryRow* scores) const {
    const bool is_visible = common_keys.intersect(keys).size() == keys.size();
    for (size_t i = 0; i < queries.size(); ++i) {
      float* column = get_column(scores, i);
      if (queries[i].mask) apply_mask(queries[i], keys, column, kPanelQueries);
      if (is_visible) continue;
      const int first = std::min(queries[i].keys.first, keys.end) - keys.first;
      for (int j = 0; j < first; ++j) column[j * kPanelQueries] = kHiddenScore;
      for (int j = std::max(queries[i].keys.end - keys.first, 0); j < keys.size(); ++j)
        column[j * kPanelQueries] = kHiddenScore;
    }
  }

  void store_results(const HeadRows& v, float* result) {
    for (size_t i = 0; i < queries.size(); ++i, result += v.get_padded_size()) {
      for (int d = 0; d < v.size; ++d) result[d] = get_column(out, i)[d * kPanelQueries];
      get_softmax_state(result, v.size) = {*get_column(&peaks, i), *get_column(&sums, i)};
    }
  }

  static float* get_column(QueryRow* panel, int query) {
    return reinterpret_cast<float*>(panel) + query;
  }
};

// Up to kPromptQueries queries and any number of keys.
void attend_prompt(const AttentionTile& tile) {
  const int key_stride = tile.k.get_padded_size(), value_stride = tile.v.get_padded_size();
  float *k = tile.scratch, *v = k + kKeyBlock * key_stride;
  QueryRow* storage = reinterpret_cast<QueryRow*>(v + kKeyBlock * value_stride);
  QueryPanel panels[kPromptQueries / kPanelQueries];
  const int panel_count = (tile.queries.size() + kPanelQueries - 1) / kPanelQueries;
  for (int p = 0; p < panel_count; ++p)
    panels[p].initialize(tile, p * kPanelQueries, storage + p * (key_stride + value_stride), k);
  for (int first = tile.keys.first; first < tile.keys.end; first += kKeyBlock) {
    const KeyRange block = tile.keys.intersect({first, first + kKeyBlock});
    stage_rows(tile.k, first, block.size(), k);
    stage_rows(tile.v, first, block.size(), v);
    for (int p = 0; p < panel_count; ++p) {
      const KeyRange keys = block.intersect(panels[p].any_keys);
      const int skipped = keys.first - first;
      if (keys.size() > 0)
        panels[p].attend(tile, keys, k + skipped * key_stride, v + skipped * value_stride);
    }
  }
  for (int p = 0; p < panel_count; ++p)
    panels[p].store_results(tile.v, tile.results + p * kPanelQueries * value_stride);
}

// Decoding: lanes are the columns of a head. Two queries share each load of a key or a value.
constexpr int kDecodeColumns = 4 * kLanes, kDecodeBlockRows = 16;

// Consecutive keys or values, in the cache or staged.
struct RowBlock {
  const char* data;
  ptrdiff_t stride;  // In bytes.
  int count, size;

  // Prefetches the same kDecodeColumns of the next block.
  template <int Bytes>
  MOE_INLINE void prefetch(const char* columns) const {
    for (int byte = 0; byte < kDecodeColumns * Bytes; byte += 64)
      __builtin_prefetch(columns + kDecodeBlockRows * stride + byte);
  }
};

// scores[i][j] = q[i] . keys[j], for two queries and `count` rounded up to 4.
template <ScalarType Type>
void score_keys(const RowBlock keys, const float* q, int q_stride, float* scores) {
  constexpr int kBytes = get_byte_size(Type);
  for (int j = 0; j < keys.count; j += 4) {
    const char* rows[4];
    static_for<4>([&](auto r) MOE_INLINE {
      rows[r] = keys.data + std::min(j + r, keys.count - 1) * keys.stride;
    });
    F32 a[4] = {}, b[4] = {};
    for (ptrdiff_t first = 0; first < keys.size; first += kDecodeColumns) {
      static_for<4>([&](auto r) MOE_INLINE { keys.prefetch<kBytes>(rows[r] + first * kBytes); });
      static_for<4>([&](auto v) MOE_INLINE {
        const ptrdiff_t d = first + v * kLanes;
        const F32 qa = pin_to_register(load<F32>(q + d)),
                  qb = pin_to_register(load<F32>(q + q_stride + d));
        static_for<4>([&](auto r) MOE_INLINE {
          const F32 key = pin_to_register(load_as_fp32<Type>(rows[r] + d * kBytes));
          a[r] = fma(key, qa, a[r]);
          b[r] = fma(key, qb, b[r]);
        });
      });
    }
    store(scores + j, reduce_sum4(a[0], a[1], a[2], a[3]));
    store(scores + kDecodeKeys + j, reduce_sum4(b[0], b[1], b[2], b[3]));
  }
}

// out[i] += the sum over j of weights[i][j] * values[j], for two queries.
template <ScalarType Type>
void add_values(const RowBlock values, const float* weights, float* out, int out_stride) {
  constexpr int kBytes = get_byte_size(Type);
  for (int d = 0; d < values.size; d += kDecodeColumns) {
    F32 a[4], b[4];
    static_for<4>([&](auto v) MOE_INLINE {
      a[v] = load<F32>(out + d + v * kLanes);
      b[v] = load<F32>(out + out_stride + d + v * kLanes);
    });
    const char* row = values.data + d * kBytes;
    for (int j = 0; j < values.count; ++j, row += values.stride) {
      values.prefetch<kBytes>(row);
      const F32 first = splat(weights[j]), second = splat(weights[kDecodeKeys + j]);
      static_for<4>([&](auto v) MOE_INLINE {
        const F32 value = pin_to_register(load_as_fp32<Type>(row + v * kLanes * kBytes));
        a[v] = fma(value, first, a[v]);
        b[v] = fma(value, second, b[v]);
      });
    }
    static_for<4>([&](auto v) MOE_INLINE {
      store(out + d + v * kLanes, a[v]);
      store(out + out_stride + d + v * kLanes, b[v]);
    });
  }
}

// Calls body(type, block, index of its first row, index of a pair's first query). Rows are staged
// if the loops above would read past their end.
template <class Body>
void for_each_row_block(const AttentionTile& tile, const HeadRows& rows, const Body& body) {
  const bool is_staged = rows.size % kDecodeColumns;
  if (is_staged) std::fill_n(tile.scratch, kDecodeBlockRows * rows.get_padded_size(), 0.0f);
  for (int first = 0; first < tile.keys.size(); first += kDecodeBlockRows) {
    const int count = std::min(kDecodeBlockRows, tile.keys.size() - first);
    if (is_staged) stage_rows(rows, tile.keys.first + first, count, tile.scratch);
    const FloatPointer data =
        is_staged ? get_float_pointer(tile.scratch) : rows[tile.keys.first + first];
    const ptrdiff_t stride = is_staged ? rows.get_padded_size() : rows.stride;
    const RowBlock block{data.data, stride * get_byte_size(data.type), count, rows.size};
    dispatch_float_type(data.type, [&](auto type) {
      for (size_t i = 0; i < tile.queries.size(); i += 2) body(type, block, first, i);
    });
  }
}

// Replaces the scores of `keys` with their weights.
SoftmaxState compute_weights(const Query& query, KeyRange keys, float* scores) {
  if (query.mask) apply_mask(query, keys, scores, 1);
  const int count = (keys.size() + kLanes - 1) / kLanes * kLanes;
  const KeyRange visible = keys.intersect(query.keys);
  std::fill_n(scores, std::min(count, visible.first - keys.first), kHiddenScore);
  std::fill(scores + std::max(0, visible.end - keys.first), scores + count, kHiddenScore);
  F32 peaks = splat(kInitialPeak), sums{};
  for (int j = 0; j < count; j += kLanes) peaks = raise_peak(peaks, load<F32>(scores + j));
  const float peak = reduce_peak(peaks);
  for (int j = 0; j < count; j += kLanes) {
    const F32 weights = compute_weight(load<F32>(scores + j) - peak);
    store(scores + j, weights);
    sums += weights;
  }
  return {peak, reduce_sum4(sums, sums, sums, sums)[0]};
}

// Up to kDecodeQueries queries and kDecodeKeys keys.
void attend_decode(const AttentionTile& tile) {
  const int key_stride = tile.k.get_padded_size(), value_stride = tile.v.get_padded_size();
  const int query_count = tile.queries.size(), padded_count = query_count + query_count % 2;
  float* q = tile.scratch + kKeyBlock * std::max(key_stride, value_stride);
  float *out = q + padded_count * key_stride, *scores = out + padded_count * value_stride;
  std::fill(q, scores, 0.0f);
  for (int i = 0; i < query_count; ++i) {
    stage_rows({tile.queries[i].q, 0, tile.k.size}, 0, 1, q + i * key_stride);
    for (int d = 0; d < tile.k.size; ++d) q[i * key_stride + d] *= tile.scale;
  }
  for_each_row_block(tile, tile.k, [&](auto type, const RowBlock& keys, int first, int i) {
    score_keys<type>(keys, q + i * key_stride, key_stride, scores + i * kDecodeKeys + first);
  });
  for (int i = 0; i < query_count; ++i) {
    get_softmax_state(out + i * value_stride, tile.v.size) =
        compute_weights(tile.queries[i], tile.keys, scores + i * kDecodeKeys);
  }
  for_each_row_block(tile, tile.v, [&](auto type, const RowBlock& values, int first, int i) {
    add_values<type>(values, scores + i * kDecodeKeys + first, out + i * value_stride,
                     value_stride);
  });
  std::copy_n(out, query_count * value_stride, tile.results);
}

}  // namespace
}  // namespace moe_core::cpu
