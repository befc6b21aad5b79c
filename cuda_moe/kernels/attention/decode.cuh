// Attention for one query token per sequence, in one launch: the norms, RoPE, the cache append,
// split-KV attention (flash decoding) and the merge of the splits.
//
// A group is up to 16 query heads that share a KV head. They are the MMA's rows, so each key is
// read once. Keys are numbered by their distance from the query, which puts the new key in the
// first row of the first split at every position. The grid does not depend on the position: it has
// `split_count` worker blocks per group, of which a short context uses few, and then merger blocks.
// Mergers wait only for blocks with lower indices, which start first and wait for nothing.
//
// A block's warps divide the keys for the scores and the columns for the output, so that no output
// is reduced across warps.
#pragma once

#include "attention/merge.cuh"
#include "attention/new_token.cuh"
#include "attention/tile.cuh"

template <class Config>
struct AttentionDecode {
  using T = typename Config::T;
  using Problem = AttentionProblem<Config>;
  using Group = HeadGroup<Config>;
  using Merger = SplitMerger<Config>;
  static constexpr int kThreads = Config::kThreads, kWarps = kThreads / kWarpSize;
  static constexpr int kRows = Config::kRows, kRowHalves = ceil_div(kRows, 8);
  static constexpr int kKeys = kWarps * kMmaK, kStages = Config::kStages;
  static constexpr int kKeyBatch = const_min(kKeys, 64);  // A short tile skips its empty batches.
  static constexpr auto kRowRole = kRowHalves == 1 ? FragmentRole::eight_rows : FragmentRole::rows;
  static constexpr int kUnits = Merger::kUnitsPerHead, kUnitsPerWarp = ceil_div(kUnits, kWarps);
  static constexpr bool kAppends = is_present_v<typename Config::Position>;

  Problem problem;
  NewTokens<Config> tokens;
  Merger merger;
  int64 group_count;

  struct SharedStorage {
    Tile<T, kKeys, Config::kHeadSize> keys[kStages];
    Tile<T, kKeys, Config::kValueSize> values[kStages];
    Tile<T, kMmaRows, Config::kHeadSize> queries;
    Tile<T, kMmaRows, kKeys> weights;
    Vector<float, kWarps> maxima[kMmaRows];
  };
  static_assert(sizeof(SharedStorage) <= Config::kSharedBytes);

  // The keys are divided evenly among the active splits.
  struct Context {
    int position, key_count, keys_per_split, active_splits;
  };

  Context get_context(int position) const {
    const int count = position < int(problem.capacity) ? min(position + 1, int(problem.window)) : 0;
    // A merge takes about as long as one more tile.
    if (count <= 2 * Config::kMinSplitKeys) return {position, count, 2 * Config::kMinSplitKeys, 1};
    const uint32 share = (count - 1u) / uint32(merger.split_count) + 1;
    const int keys = max(ceil_div(share, kMmaK) * kMmaK, Config::kMinSplitKeys);
    return {position, count, keys, int((count - 1u) / keys + 1)};
  }

  // A split's distances are from `first` up to `end`.
  struct Range {
    int position, first, end;

    Range(const Context& context, int split)
        : position(context.position),
          first(split * context.keys_per_split),
          end(min(first + context.keys_per_split, context.key_count)) {}
  };

  // Starts copying the keys or values from `distance` on, as one commit group.
  template <class TileType>
  static void copy_tile(TileType& tile, const Heads<T>& cache, const Group& group,
                        const Range& range, int distance) {
    if (distance < range.end) {
      const T* newest = &cache(group.sequence, group.key_head, range.position - distance);
      tile.template copy_rows<kThreads, kKeyBatch>(newest, -cache.strides[2], range.end - distance,
                                                   kAppends && distance == 0);
    }
    cp_async_commit();
  }

  void fill_stages(SharedStorage& shared, const Group& group, const Range& range) const {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) {
      copy_tile(shared.keys[i], problem.keys, group, range, range.first + i * kKeys);
      copy_tile(shared.values[i], problem.values, group, range, range.first + i * kKeys);
    }
  }

  static int get_row(int r) { return 8 * r + get_quad_index(); }

  // A warp's output columns, and the softmax state, which is the same in all warps.
  struct State {
    Accumulator output[kUnitsPerWarp][2] = {}, sums[2] = {};
    float maxima[2] = {kLowestFloat, kLowestFloat};
  };

  // Computes the scores of a warp's 16 keys, and publishes their maxima.
  void compute_scores(Accumulator (&scores)[2], SharedStorage& shared, int stage,
                      const Group& group, const Range& range, int distance, float scale) const {
    Accumulator partials[2][2] = {};  // Two dependency chains.
    const bool has_keys = distance + get_warp_index() * kMmaK < range.end;
#pragma unroll
    for (int column = 0; has_keys && column < Config::kHeadSize; column += kMmaK) {
      Fragments<T> a, b;
      shared.queries.template load_fragments<kRowRole>(a, 0, column);
      shared.keys[stage].template load_fragments<FragmentRole::keys>(b, get_warp_index() * kMmaK,
                                                                     column);
      multiply_fragments<T>(partials[column / kMmaK % 2], a, b);
    }
#pragma unroll
    for (int r = 0; r < kRowHalves; ++r) {
      float maximum = kLowestFloat;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key =
            distance + get_warp_index() * kMmaK + i / 2 * 8 + 2 * get_quad_lane() + i % 2;
        const float score = partials[0][i / 2][r][i % 2] + partials[1][i / 2][r][i % 2];
        scores[i / 2][r][i % 2] =
            problem.mask_score(score * scale, key < range.end, group.sequence,
                               group.get_head(get_row(r)), 0, range.position - key);
        maximum = fmaxf(maximum, scores[i / 2][r][i % 2]);
      }
      maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 1));
      maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 2));
      if (get_quad_lane()) continue;
      shared.maxima[get_row(r)].elements[get_warp_index()] = maximum;
    }
  }

  static void publish_weights(const Accumulator (&scores)[2], SharedStorage& shared, State& state) {
#pragma unroll
    for (int r = 0; r < kRowHalves; ++r) {
      const int row = get_row(r);
      const auto warp_maxima = shared.maxima[row];
      float maximum = state.maxima[r];
#pragma unroll
      for (float value : warp_maxima.elements) maximum = fmaxf(maximum, value);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int column = get_warp_index() * kMmaK + 8 * n + 2 * get_quad_lane();
        *reinterpret_cast<typename Problem::Pair*>(shared.weights.get_element(row, column)) = {
            from_float<T>(Problem::exponentiate(scores[n][r][0] - maximum)),
            from_float<T>(Problem::exponentiate(scores[n][r][1] - maximum))};
      }
      const float correction = Problem::exponentiate(state.maxima[r] - maximum);
      state.maxima[r] = maximum, state.sums[0][r][0] *= correction;
#pragma unroll
      for (int i = 0; i < 4 * kUnitsPerWarp; ++i) {
        state.output[i / 4][i / 2 % 2][r][i % 2] *= correction;
      }
    }
  }

  static int get_unit(int i) { return i * kWarps + get_warp_index(); }

  static void accumulate_values(SharedStorage& shared, int stage, int key_count, State& state) {
    const Operand<T> one = to_operand<T>(1, 1);
#pragma unroll
    for (int key = 0; key < kKeys; key += kMmaK) {
      if (key > 0 && key % kKeyBatch == 0 && key >= key_count) break;
      Fragments<T> a, b;
      shared.weights.template load_fragments<kRowRole>(a, 0, key);
#pragma unroll
      for (int i = 0; i < kUnitsPerWarp; ++i) {
        const int column = min(get_unit(i), kUnits - 1) * kMmaK;
        shared.values[stage].template load_fragments<FragmentRole::values>(b, key, column);
        multiply_fragments<T>(state.output[i], a, b);
      }
      // A product with ones gives every lane the row sums, without shuffles.
      multiply_fragments<T, 1>(state.sums, a, {{one, one}});
    }
  }

  // The stages must be filling already. Each barrier also frees the buffer that was read before it.
  State attend_range(SharedStorage& shared, const Group& group, const Range& range,
                     float scale) const {
    State state;
    int stage = 0;
    for (int distance = range.first; distance < range.end; distance += kKeys) {
      const int next = distance + kStages * kKeys;
      Accumulator scores[2];
      cp_async_wait<2 * kStages - 1>();
      __syncthreads();
      compute_scores(scores, shared, stage, group, range, distance, scale);
      __syncthreads();
      copy_tile(shared.keys[stage], problem.keys, group, range, next);
      publish_weights(scores, shared, state);
      cp_async_wait<2 * kStages - 1>();
      __syncthreads();
      accumulate_values(shared, stage, range.end - distance, state);
      if (next < range.end) __syncthreads();
      copy_tile(shared.values[stage], problem.values, group, range, next);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    return state;
  }

  // Calls `visit(i, r, n)` for each of a lane's pairs, `State::output[i][n][r]`.
  template <class Visitor>
  static void for_each_output(Visitor visit) {
#pragma unroll
    for (int index = 0; index < kUnitsPerWarp * kRowHalves * 2; ++index) {
      const int i = index / 2 / kRowHalves, r = index / 2 % kRowHalves;
      if (get_unit(i) < kUnits && get_row(r) < kRows) visit(i, r, index % 2);
    }
  }

  static int get_column(int i, int n) { return get_unit(i) * kMmaK + 8 * n + 2 * get_quad_lane(); }

  void run_worker(SharedStorage& shared, uint32 index, int split) const {
    const Group group(index);
    NewToken<Config> token = {problem, tokens, group,
                              kAppends && split == 0 && get_warp_index() == kWarps - 1};
    const auto load_context_data = [&](const Context& context) {
      token.rotation.load(tokens.frequencies);
      fill_stages(shared, group, Range(context, split));
      token.rotation.set_position(context.position, tokens.rope_scale);
    };

    // Until the wait, an earlier kernel may still write the position, so it is only a prediction.
    Context context = get_context(problem.load_position(group.sequence));
    const float scale = compute_here(float(problem.scale));
    T* outputs[kRowHalves];
    PartialResult* results[kRowHalves];
#pragma unroll
    for (int r = 0; r < kRowHalves; ++r) {
      const int head = group.get_head(get_row(r));
      const int unit = (group.sequence * Group::kHeads + head) * kUnits;
      outputs[r] = compute_here(&problem.out(group.sequence, head, 0));
      results[r] = compute_here(merger.get_results(unit + get_warp_index()) + split);
      prefetch_l2(problem.sinks + head);
    }
    token.prepare();
    // Only the caller knows whether an earlier kernel may still write the caches.
    if (Config::kHasConstantWeights) load_context_data(context);
    scheduling_barrier();
    pdl_wait();
    const int position = problem.load_position(group.sequence);
    token.load();
    if (!Config::kHasConstantWeights) load_context_data(context);
    if (position != context.position) {
      cp_async_wait<0>();
      load_context_data(context = get_context(position));
    }
    if (split >= context.active_splits) return;
    token.store_tiles(shared);
    float sinks[2];
    typename Problem::Pair gates[kUnitsPerWarp][2][2];
    for_each_output([&](int i, int r, int n) {
      const int head = group.get_head(get_row(r));
      const int column = min(get_column(i, n), Config::kValueSize - 2);
      sinks[r] = problem.load_sink(head);
      gates[i][r][n] = problem.load_gate(group.sequence, head, 0, column);
    });
    const State state = attend_range(shared, group, Range(context, split), scale);
    for_each_output([&](int i, int r, int n) {
      const float (&pair)[2] = state.output[i][n][r];
      const float maximum = state.maxima[r], sum = state.sums[0][r][0];
      if (context.active_splits > 1) {
        PartialResult& result = results[r][i * kWarps * merger.split_count];
        result.outputs[4 * n + get_quad_lane()].send({pair[0], pair[1]});
        if (n + get_quad_lane() == 0) result.statistics.send({maximum, sum});
      } else if (get_column(i, n) < Config::kValueSize) {
        const float factor = problem.get_normalizer(maximum, sum, sinks[r], position);
        Problem::store_output(outputs[r] + get_column(i, n), pair[0], pair[1], factor,
                              gates[i][r][n]);
      }
    });
    if (context.key_count > 0) token.append(position);
  }

  void run() const {
    extern __shared__ __align__(128) char shared_memory[];
    pdl_launch_dependents();  // The next kernel loads its weights during this one.
    const uint32 groups = group_count, worker_count = groups * merger.split_count;
    if (blockIdx.x < worker_count) {
      auto& shared = *reinterpret_cast<SharedStorage*>(shared_memory);
      run_worker(shared, blockIdx.x % groups, blockIdx.x / groups);
    } else {
      merger.run(problem, blockIdx.x - worker_count, gridDim.x - worker_count,
                 [&](int position) { return get_context(position); });
    }
  }
};
