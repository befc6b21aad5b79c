// The q, k and v of a decode step, from global memory to the tiles and the caches.
#pragma once

#include "attention/rotary.cuh"

// Up to 16 query heads of one sequence that share a KV head.
template <class Config>
struct HeadGroup {
  static constexpr int kHeads = Config::kKeyHeads * Config::kGroupSize;

  uint32 sequence, first_head, key_head;

  explicit HeadGroup(uint32 index)
      : sequence(index * Config::kRows / kHeads),
        first_head(index * Config::kRows % kHeads),
        key_head(first_head / Config::kGroupSize) {}

  // Rows past the last one repeat it.
  uint32 get_head(int row) const { return first_head + min(row, Config::kRows - 1); }
};

// The first warps take the queries. If `has_key`, this warp takes k and v.
template <class Config>
struct NewToken {
  using T = typename Config::T;
  static constexpr int kLanes = Config::kLanesPerHead, kStep = Config::kThreads / kLanes;
  static constexpr int kPasses = ceil_div(Config::kRows, kStep), kLength = 16 / sizeof(T);
  static constexpr int kValuePasses = ceil_div(Config::kValueSize, kWarpSize* kLength);

  const AttentionProblem<Config>& problem;
  const NewTokens<Config>& tokens;
  const HeadGroup<Config> group;
  const bool has_key;
  const T *query_rows[kPasses], *key_row, *value_row;
  float eps;
  Rotation<Config> rotation;
  HeadInput<Config, typename Config::QueryNorm> queries[kPasses];
  HeadInput<Config, typename Config::KeyNorm> raw_key;
  typename HeadSlice<Config, T>::Rounded key;
  uint4 value[kValuePasses];

  static int get_row(int pass) { return pass * kStep + threadIdx.x / kLanes; }
  static int get_column(int pass) { return (pass * kWarpSize + get_lane_index()) * kLength; }
  static bool has_rows(int pass) {
    return pass * kStep + get_warp_index() * (kWarpSize / kLanes) < Config::kRows;
  }

  // What can precede `pdl_wait`. Between two steps, other weights evict the small arrays from L2.
  void prepare() {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      query_rows[i] = compute_here(&problem.q(group.sequence, group.get_head(get_row(i)), 0));
    }
    key_row = compute_here(&tokens.k(group.sequence, group.key_head, 0));
    value_row = compute_here(&tokens.v(group.sequence, group.key_head, 0));
    eps = compute_here(float(tokens.eps));
    const int column = min(8 * threadIdx.x, Config::kHeadSize - 1u);
    prefetch_l2(tokens.q_norm + column);
    prefetch_l2(tokens.k_norm + column);
    if (Config::kPairs > 0) prefetch_l2(tokens.frequencies + min(column, Config::kPairs - 1));
  }

  void load() {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (!has_rows(i)) continue;
      const int head = group.get_head(get_row(i));
      queries[i].load(query_rows[i], head, problem.q.strides[1], tokens.q_norm);
    }
    if (!has_key) return;
    raw_key.load(key_row, group.key_head, tokens.k.strides[1], tokens.k_norm);
#pragma unroll
    for (int i = 0; i < kValuePasses; ++i) {
      const int column = min(get_column(i), Config::kValueSize - kLength);
      value[i] = *reinterpret_cast<const uint4*>(value_row + column);
    }
  }

  // Calls the functions with a column, for the address to write.
  template <class GetKey, class GetValue>
  void store_key_and_value(GetKey get_key, GetValue get_value) const {
    if (get_lane_index() < kLanes) key.store(get_key);
#pragma unroll
    for (int i = 0; i < kValuePasses; ++i) {
      if (get_column(i) >= Config::kValueSize) continue;
      *reinterpret_cast<uint4*>(get_value(get_column(i))) = value[i];
    }
  }

  template <class Storage>
  void store_tiles(Storage& shared) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (!has_rows(i)) continue;
      const auto query = queries[i].transform(rotation, eps);
      if (get_row(i) >= Config::kRows) continue;
      query.store([&](int column) { return shared.queries.get_element(get_row(i), column); });
    }
    if (!has_key) return;
    key = raw_key.transform(rotation, eps);
    store_key_and_value([&](int column) { return shared.keys[0].get_element(0, column); },
                        [&](int column) { return shared.values[0].get_element(0, column); });
  }

  // Every group of a KV head has the new row, and the first one writes it.
  void append(int position) const {
    if (!has_key || group.first_head % Config::kGroupSize) return;
    store_key_and_value(
        [&](int column) {
          return &problem.keys(group.sequence, group.key_head, position) + column;
        },
        [&](int column) {
          return &problem.values(group.sequence, group.key_head, position) + column;
        });
  }
};
