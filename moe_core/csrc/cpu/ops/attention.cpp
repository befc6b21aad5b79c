// RoPE and attention. A result depends on neither the thread count nor the other sequences.
#include <array>
#include <cmath>
#include <limits>

#include "cpu/attention_tile.h"
#include "cpu/eval.h"
#include "cpu/thread_pool.h"
#include "cpu/token_loops.h"

namespace moe_core::cpu {
namespace {

// Up to this many tokens per sequence, the keys are split among tasks as well.
constexpr int kMaxDecodeTokens = 8;

// At least `count` floats that belong to this thread, aligned to a cache line.
float* get_thread_scratch(size_t count) {
  struct alignas(64) CacheLine {
    float values[16];
  };
  thread_local std::vector<CacheLine> lines;
  if (lines.size() <= count / 16) lines.resize(count / 16 + 1);
  return lines[0].values;
}

// A tensor of heads, in either axis order.
struct Heads {
  FloatPointer data;
  int head_count, token_count, size;
  ptrdiff_t sequence_stride, head_stride, token_stride;

  // For [B, heads, L, D], or with head_axis = 2 for [B, L, heads, D].
  static Heads from_tensor(const TensorView& t, int head_axis = 1) {
    return {get_float_pointer(t, 0),
            t.shape(head_axis),
            t.shape(3 - head_axis),
            t.shape(3),
            t.strides[0],
            t.strides[head_axis],
            t.strides[3 - head_axis]};
  }

  // Contiguous [B, L, heads, size], with the head and token counts of this tensor.
  Heads with_storage(FloatPointer storage, int size) const {
    const ptrdiff_t width = ptrdiff_t{head_count} * size;
    return {storage, head_count, token_count, size, token_count * width, size, width};
  }

  FloatPointer operator()(size_t sequence, int head, int token) const {
    return data + (sequence * sequence_stride + head * head_stride + token * token_stride);
  }

  void store(const Context& ctx, size_t sequence, int head, int token, const float* row) const {
    ctx.kernels.store_row(row, size, data.type,
                          const_cast<char*>((*this)(sequence, head, token).data));
  }

  int get_padded_size() const { return size + kRowMultiple; }
};

// Clamped, so that adding token counts cannot overflow.
int64_t get_first_position(const Context& ctx, const Positions& positions, size_t sequence) {
  constexpr int64_t kLimit = int64_t{1} << 61;
  if (!positions.offsets) return std::clamp(positions.offset, -kLimit, kLimit);
  const int64_t offset = load_integer(ctx[positions.offsets], sequence);
  if (offset < 0 && ctx[positions.offsets].type == ScalarType::Uint64) return kLimit;
  return std::clamp(offset, -kLimit, kLimit);
}

// Normalizes and rotates the heads of one token. All of them share its sines and cosines.
class HeadEncoder {
 public:
  HeadEncoder(const Context& ctx, const Rotation& rotation, int64_t position, int max_padded_size)
      : ctx_(ctx),
        pair_count_(rotation.frequencies ? ctx[rotation.frequencies].size() : 0),
        is_interleaved_(rotation.is_interleaved),
        row_(get_thread_scratch(max_padded_size + 2 * pair_count_)),
        cosines_(row_ + max_padded_size),
        sines_(cosines_ + pair_count_) {
    for (int i = 0; i < pair_count_; ++i) {
      // In fp32, the angle would be wrong by 0.004 at position 100,000.
      const double angle = position * double{load_float(ctx[rotation.frequencies], i)};
      cosines_[i] = rotation.scale * std::cos(angle);
      sines_[i] = rotation.scale * std::sin(angle);
    }
  }

  // Writes token `token` of `in` as token `out_token` of `out`.
  void encode(const Heads& in, size_t sequence, int token, const Heads& out, int out_token,
              Input norm_weight = {}, float eps = 0) const {
    const int norm_size = norm_weight ? ctx_[norm_weight].size() : in.size;
    const int heads_per_norm = norm_size / in.size;
    float factor = 1;
    for (int head = 0; head < in.head_count; ++head) {
      ctx_.kernels.load_row(in(sequence, head, token), in.size, row_);
      if (norm_weight && head % heads_per_norm == 0) {
        float sum = 0;
        for (int h = head; h < head + heads_per_norm; ++h)
          sum += ctx_.kernels.dot(in(sequence, h, token), in(sequence, h, token), in.size);
        factor = 1 / std::sqrt(sum / norm_size + eps);
      }
      if (norm_weight) {
        const auto weight = get_float_pointer(ctx_[norm_weight], head % heads_per_norm * in.size);
        ctx_.kernels.scale_row(row_, in.size, factor, weight, {});
      }
      is_interleaved_ ? rotate<2>(row_, row_ + 1) : rotate<1>(row_, row_ + pair_count_);
      out.store(ctx_, sequence, head, out_token, row_);
    }
  }

 private:
  template <int Stride>
  void rotate(float* first, float* second) const {
    for (ptrdiff_t i = 0; i < pair_count_; ++i) {
      const float a = first[i * Stride], b = second[i * Stride];
      first[i * Stride] = a * cosines_[i] - b * sines_[i];
      second[i * Stride] = a * sines_[i] + b * cosines_[i];
    }
  }

  const Context& ctx_;
  const int pair_count_;
  const bool is_interleaved_;
  float *const row_, *const cosines_, *const sines_;
};

// Shrinks the query's range to the keys that its boolean mask selects, and drops the mask if they
// are consecutive. So causal, sliding-window and padding masks cost almost nothing.
void narrow_to_mask(Query& query) {
  if (query.mask->type != ScalarType::Uint8 || query.mask_stride != 1) return;
  const char* row = query.mask->data + query.mask_offset;
  const auto find = [&, end = query.keys.end](int first, int value) -> int {
    const void* found = first < end ? std::memchr(row + first, value, end - first) : nullptr;
    return found ? static_cast<const char*>(found) - row : end;
  };
  query.keys.first = find(query.keys.first, 1);
  const int gap = find(query.keys.first, 0);
  if (find(gap, 1) == query.keys.end) query = {query.q, {query.keys.first, gap}};
}

// The queries of one KV head are numbered by token, then by query head.
struct AttentionProblem {
  const Context& ctx;
  Heads q, k, v, out;
  Softmax softmax;
  std::optional<Positions> positions;  // Those of the queries, if attention is causal.
  Input mask;
  std::optional<Heads> gate;

  int get_group_size() const { return q.head_count / k.head_count; }
  size_t get_query_count() const { return size_t{1} * q.token_count * get_group_size(); }

  KeyRange get_visible_keys(size_t sequence, int token) const {
    if (!positions) return {0, k.token_count};
    const int end = std::clamp<int64_t>(get_first_position(ctx, *positions, sequence) + token + 1,
                                        0, k.token_count);
    return {softmax.window ? std::max(0, end - softmax.window) : 0, end};
  }

  Query get_query(size_t sequence, int key_head, size_t index, KeyRange keys) const {
    const int token = index / get_group_size();
    const int head = key_head * get_group_size() + index % get_group_size();
    Query query{q(sequence, head, token), keys.intersect(get_visible_keys(sequence, token))};
    if (!mask) return query;
    const auto get_stride = [&](int axis) {
      return ctx[mask].shape(axis) > 1 ? ctx[mask].strides[axis] : 0;
    };
    query.mask = &ctx[mask];
    query.mask_offset = sequence * get_stride(0) + head * get_stride(1) + token * get_stride(2);
    query.mask_stride = get_stride(3);
    narrow_to_mask(query);
    return query;
  }

  // Runs `kernel` on up to MaxCount queries and on `keys`. Returns the results, which are in this
  // thread's scratch if `results` is null.
  template <size_t MaxCount>
  float* run_tile(void (*kernel)(const AttentionTile&), size_t sequence, int key_head,
                  size_t first_query, KeyRange keys, float* results) const {
    Query storage[MaxCount];
    const std::span queries(storage, std::min(MaxCount, get_query_count() - first_query));
    for (size_t i = 0; i < queries.size(); ++i)
      queries[i] = get_query(sequence, key_head, first_query + i, keys);
    AttentionTile tile{queries,
                       {k(sequence, key_head, 0), k.token_stride, k.size},
                       {v(sequence, key_head, 0), v.token_stride, v.size},
                       get_key_span(queries),
                       softmax.scale,
                       nullptr,
                       results};
    tile.scratch = get_thread_scratch(tile.get_scratch_size() + MaxCount * get_result_size());
    if (!results) tile.results = tile.scratch + tile.get_scratch_size();
    kernel(tile);
    return tile.results;
  }

  size_t get_result_size() const { return get_padded_head_size(v.size); }

  // Merges `count` partial results of a query, which are `stride` floats apart, into the first, and
  // writes its output.
  void finish_query(size_t sequence, int key_head, size_t index, float* result, int count = 1,
                    size_t stride = 0) const {
    const int token = index / get_group_size();
    const int head = key_head * get_group_size() + index % get_group_size();
    const auto get_state = [&](int i) { return get_softmax_state(result + i * stride, v.size); };
    const float sink = softmax.sinks ? load_float(ctx[softmax.sinks], head)
                                     : -std::numeric_limits<float>::infinity();
    float peak = sink;
    for (int i = 0; i < count; ++i) peak = std::max(peak, get_state(i).peak);
    float sum = std::exp(sink - peak);
    for (int i = 0; i < count; ++i) sum += get_state(i).sum * std::exp(get_state(i).peak - peak);
    if (sum == 0) sum = 1;  // No key is visible.
    if (positions && get_first_position(ctx, *positions, sequence) + token >= k.token_count)
      sum = std::numeric_limits<float>::quiet_NaN();
    ctx.kernels.scale_row(result, v.size, std::exp(get_state(0).peak - peak) / sum, {}, {});
    for (int i = 1; i < count; ++i) {
      ctx.kernels.add_scaled(get_float_pointer(result + i * stride),
                             std::exp(get_state(i).peak - peak) / sum, v.size, result);
    }
    if (gate && get_visible_keys(sequence, token).size() > 0) {  // Padding may hold NaN.
      constexpr int kBlock = 256;
      alignas(64) float factors[kBlock];
      for (int first = 0; first < v.size; first += kBlock) {
        const int size = std::min(kBlock, v.size - first);
        ctx.kernels.compute_scores(Scoring::Sigmoid, (*gate)(sequence, head, token) + first, size,
                                   factors);
        ctx.kernels.scale_row(result + first, size, 1, get_float_pointer(factors), {});
      }
    }
    out.store(ctx, sequence, head, token, result);
  }

  // Consecutive tasks share a KV head, and its most expensive queries come first.
  void run_prompts(size_t sequence_count) const {
    const size_t tile_count = (get_query_count() + kPromptQueries - 1) / kPromptQueries;
    parallel_for(sequence_count * k.head_count * tile_count, [&](size_t task) {
      const size_t sequence = task / tile_count / k.head_count;
      const int key_head = task / tile_count % k.head_count;
      const size_t first = (tile_count - 1 - task % tile_count) * kPromptQueries;
      float* result = run_tile<kPromptQueries>(ctx.kernels.attend_prompt, sequence, key_head, first,
                                               {0, k.token_count}, nullptr);
      const size_t end = std::min(first + kPromptQueries, get_query_count());
      for (size_t i = first; i < end; ++i, result += get_result_size())
        finish_query(sequence, key_head, i, result);
    });
  }

  // Split-KV: each task takes kDecodeKeys keys, and a second pass merges the results.
  void run_decode(size_t sequence_count) const {
    const auto get_first_key = [&](size_t sequence) { return get_visible_keys(sequence, 0).first; };
    size_t split_count = 1;
    for (size_t sequence = 0; sequence < sequence_count; ++sequence) {
      const size_t size =
          get_visible_keys(sequence, q.token_count - 1).end - get_first_key(sequence);
      split_count = std::max(split_count, (size + kDecodeKeys - 1) / kDecodeKeys);
    }
    const size_t query_count = get_query_count(), split_floats = query_count * get_result_size();
    const size_t tile_count = (query_count + kDecodeQueries - 1) / kDecodeQueries;
    for_each_chunk(sequence_count, k.head_count * split_count * split_floats, [&](Range sequences) {
      const size_t head_count = sequences.count * k.head_count;
      const ScratchRows results(ctx, head_count * split_count, split_floats);
      parallel_for(head_count * split_count * tile_count, [&](size_t task) {
        const size_t row = task / tile_count, head = row / split_count;
        const size_t sequence = sequences.first + head / k.head_count;
        const size_t first_query = task % tile_count * kDecodeQueries;
        const int first_key = get_first_key(sequence) + row % split_count * kDecodeKeys;
        run_tile<kDecodeQueries>(ctx.kernels.attend_decode, sequence, head % k.head_count,
                                 first_query, {first_key, first_key + kDecodeKeys},
                                 results[row] + first_query * get_result_size());
      });
      for_each_row(head_count * query_count, split_count * v.size, [&](size_t row) {
        const size_t head = row / query_count, index = row % query_count;
        finish_query(sequences.first + head / k.head_count, head % k.head_count, index,
                     results[head * split_count] + index * get_result_size(), split_count,
                     results.stride());
      });
    });
  }

  void run(size_t sequence_count) const {
    q.token_count <= kMaxDecodeTokens ? run_decode(sequence_count) : run_prompts(sequence_count);
  }
};

// The time of one token's sines and cosines, in copied floats.
constexpr size_t kRotationWork = 4096;

}  // namespace

void eval(const LogSumExp& op, const Context& ctx) {
  const size_t width = ctx[op.x].shape(-1);
  for_each_row(ctx.outputs[0].size(), width, [&](size_t row) {
    const float value = ctx.kernels.compute_logsumexp(ctx.find_floats(op.x, row * width), width);
    store_floats(ctx.kernels, &value, 1, ctx.outputs[0], row);
  });
}

void eval(const Rope& op, const Context& ctx) {
  const Heads x = Heads::from_tensor(ctx[op.x]), out = Heads::from_tensor(ctx.outputs[0]);
  const size_t row_count = size_t{1} * ctx[op.x].shape(0) * x.token_count;
  for_each_row(row_count, kRotationWork + x.head_count * x.size, [&](size_t row) {
    const size_t sequence = row / x.token_count, token = row % x.token_count;
    const int64_t position = get_first_position(ctx, op.positions, sequence) + token;
    HeadEncoder(ctx, op.rotation, position, x.get_padded_size())
        .encode(x, sequence, token, out, token);
  });
}

void eval(const Attention& op, const Context& ctx) {
  const Heads q = Heads::from_tensor(ctx[op.q]), k = Heads::from_tensor(ctx[op.k]),
              v = Heads::from_tensor(ctx[op.v]), out = Heads::from_tensor(ctx.outputs[0]);
  std::optional<Positions> positions;
  if (op.is_causal) positions = Positions{{}, k.token_count - q.token_count};
  AttentionProblem{ctx, q, k, v, out, op.softmax, positions, op.mask, {}}.run(ctx[op.q].shape(0));
}

void eval(const CachedAttention& op, const Context& ctx) {
  const Heads q = Heads::from_tensor(ctx[op.q], 2), k = Heads::from_tensor(ctx[op.k], 2),
              v = Heads::from_tensor(ctx[op.v], 2), keys = Heads::from_tensor(ctx[op.key_cache]),
              values = Heads::from_tensor(ctx[op.value_cache]);
  const size_t sequence_count = ctx[op.q].shape(0), row_count = sequence_count * q.token_count;
  const auto storage = ctx.allocator.allocate(ctx[op.q].size() * sizeof(float));
  const Heads queries = q.with_storage({static_cast<const char*>(storage.get())}, q.size);
  for_each_row(row_count, kRotationWork + (q.head_count + 2 * k.head_count) * q.size,
               [&](size_t row) {
                 const size_t sequence = row / q.token_count, token = row % q.token_count;
                 const int64_t position = get_first_position(ctx, op.positions, sequence) + token;
                 const HeadEncoder encoder(ctx, op.rotation, position, q.get_padded_size());
                 encoder.encode(q, sequence, token, queries, token, op.q_norm, op.eps);
                 if (position < 0 || position >= keys.token_count) return;
                 encoder.encode(k, sequence, token, keys, position, op.k_norm, op.eps);
                 for (int head = 0; head < v.head_count; ++head) {
                   std::memcpy(const_cast<char*>(values(sequence, head, position).data),
                               v(sequence, head, token).data, v.size * get_byte_size(v.data.type));
                 }
               });
  if (ctx[op.out].size() == 0) return;
  const Heads out = q.with_storage(get_float_pointer(ctx[op.out], 0), v.size);
  std::optional<Heads> gate;
  if (op.gate) gate = Heads::from_tensor(ctx[op.gate], 2);
  AttentionProblem{ctx, queries, keys, values, out, op.softmax, op.positions, {}, gate}.run(
      sequence_count);
}

// Runs the separate operations, with their intermediates appended to the inputs.
void eval(const AttentionBlock& op, const Context& ctx) {
  const TensorView& x = ctx[op.x];
  struct Intermediate {
    std::array<int, 4> dims;
    std::array<int64_t, 4> strides;
    std::shared_ptr<void> data;
  } intermediates[4];
  std::vector<TensorView> inputs(ctx.inputs.begin(), ctx.inputs.end());
  const auto add_input = [&](int width, int head_size) {
    Intermediate& tensor = intermediates[inputs.size() - ctx.inputs.size()];
    tensor = {{x.shape(0), x.shape(1), width / head_size, head_size},
              {int64_t{width} * x.shape(1), width, head_size, 1},
              ctx.allocator.allocate(x.nbytes() / x.shape(2) * width)};
    inputs.push_back({static_cast<char*>(tensor.data.get()), x.type, tensor.dims, tensor.strides});
    return Input{static_cast<int>(inputs.size()) - 1};
  };
  const auto run = [&](const auto& step, std::initializer_list<TensorView> outputs) {
    eval(step, {inputs, {outputs.begin(), outputs.end()}, ctx.allocator, ctx.kernels});
  };
  CachedAttention attention = op.attention;
  const TensorView &keys = ctx[attention.key_cache], &values = ctx[attention.value_cache];
  const auto project = [&](const ProjectionInputs& projection) {
    const int width = get_output_dim(ctx, projection);
    const Input heads = add_input(width, keys.shape(3));
    run(Linear{op.x, projection, {}, op.norm_weight, attention.eps},
        {{inputs[heads.index].data, x.type, std::array{x.shape(0), x.shape(1), width}, {}}});
    return heads;
  };
  attention.q = project(op.q);
  attention.k = project(op.k);
  attention.v = project(op.v);
  const Input attended = add_input(get_input_dim(ctx, op.o), get_input_dim(ctx, op.o));
  run(attention, {inputs[attended.index], keys, values});
  run(Linear{attended, op.o, op.x, {}, 0, op.scale}, {ctx[attention.out]});
}

}  // namespace moe_core::cpu
