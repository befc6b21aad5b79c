#include <cmath>

#include "cpu/eval.h"
#include "cpu/thread_pool.h"
#include "cpu/token_loops.h"

namespace moe_core::cpu {
namespace {

static_assert(LinearCombination::kMaxOutputs == Enter::kMaxStreams &&
              LinearCombination::kMaxInputs == Enter::kMaxStreams + 2);

void expand_streams(const Context& ctx, const Expand& op, size_t token, FloatPointer block) {
  const size_t n = ctx[op.streams].shape(-2), width = ctx[op.streams].shape(-1);
  LinearCombination combination;
  combination.output_count = n;
  const auto add_input = [&](FloatPointer row, const TensorView& factors, size_t first) {
    for (size_t target = 0; target < n; ++target)
      combination.factors[combination.input_count][target] = load_float(factors, first + target);
    combination.rows[combination.input_count++] = row;
  };
  add_input(block, ctx[op.post], token * n);
  if (op.add) add_input(get_float_pointer(ctx[op.add], token * width), ctx[op.post], token * n);
  for (size_t source = token * n; source < (token + 1) * n; ++source) {
    add_input(get_float_pointer(ctx[op.streams], source * width), ctx[op.comb], source * n);
  }
  const TensorView& streams = ctx[op.new_streams];
  ctx.kernels.combine_rows(combination, width, streams.type,
                           streams.data + token * n * width * streams.itemsize());
}

float sigmoid(float z) { return 1 / (1 + std::exp(-z)); }

// `n` is a compile-time constant so that the matrix stays in registers.
template <int n>
void run_sinkhorn(const float* logits, int iterations, float eps, float* comb) {
  float c[n * n];
  const auto normalize = [&](int outer_stride, int inner_stride, float epsilon) {
    for (int line = 0; line < n; ++line) {
      float sum = 0;
      for (int i = 0; i < n; ++i) sum += c[line * outer_stride + i * inner_stride];
      const float factor = 1 / (sum + epsilon);
      for (int i = 0; i < n; ++i) c[line * outer_stride + i * inner_stride] *= factor;
    }
  };
  for (int i = 0; i < n; ++i) {
    const float max_logit = *std::max_element(logits + i * n, logits + (i + 1) * n);
    for (int j = i * n; j < (i + 1) * n; ++j) c[j] = std::exp(logits[j] - max_logit);
  }
  normalize(n, 1, 0);
  for (float& value : c) value += eps;
  for (int i = 0; i < iterations; ++i) {
    if (i > 0) normalize(n, 1, eps);
    normalize(1, n, eps);
  }
  std::copy_n(c, n * n, comb);
}

void split_mix(const Context& ctx, const Enter& op, size_t token, FloatPointer mix) {
  constexpr void (*kSinkhornByStreamCount[Enter::kMaxStreams])(const float*, int, float, float*) = {
      run_sinkhorn<1>, run_sinkhorn<2>, run_sinkhorn<3>, run_sinkhorn<4>,
      run_sinkhorn<5>, run_sinkhorn<6>, run_sinkhorn<7>, run_sinkhorn<8>};
  const int n = op.settings.stream_count;
  alignas(64) float logits[Enter::kMaxMixSize + kRowMultiple];
  ctx.kernels.load_row(mix, op.get_mix_size(), logits);
  for (int m = 0; m < op.get_mix_size(); ++m) {
    logits[m] =
        logits[m] * load_float(ctx[op.scale], std::min(m / n, 2)) + load_float(ctx[op.base], m);
  }
  for (int i = 0; i < n; ++i) {
    ctx[op.pre].data_as<float>()[token * n + i] = sigmoid(logits[i]) + op.settings.eps;
    ctx[op.post].data_as<float>()[token * n + i] = 2 * sigmoid(logits[n + i]);
  }
  kSinkhornByStreamCount[n - 1](logits + 2 * n, op.settings.iterations, op.settings.eps,
                                ctx[op.comb].data_as<float>() + token * n * n);
}

// One token has too few values to fill a vector, so each block spans kTokens tokens.
void compute_head_weights(const Context& ctx, const Enter& op, const TensorView& pre) {
  constexpr size_t kTokens = 256;
  const size_t n = op.settings.stream_count, block = kTokens * n;
  const float scale = load_float(ctx[op.scale], 0);
  alignas(64) float base[kRowMultiple];
  ctx.kernels.load_row(get_float_pointer(ctx[op.base], 0), n, base);
  for_each_row((pre.size() + block - 1) / block, block, [&](size_t index) {
    const size_t first = index * block, count = std::min(block, pre.size() - first);
    alignas(64) float values[kTokens * Enter::kMaxStreams];
    ctx.kernels.load_row(get_float_pointer(ctx[op.mix], first), count, values);
    for (float* token = values; token < values + count; token += n) {
      for (size_t i = 0; i < n; ++i) token[i] = token[i] * scale + base[i];
    }
    ctx.kernels.compute_scores(Scoring::Sigmoid, get_float_pointer(values), count, values);
    std::transform(values, values + count, pre.data_as<float>() + first,
                   [&](float a) { return a + op.settings.eps; });
  });
}

// RMSNorm needs the whole row, so the weighted sum is computed twice instead of being stored.
void collapse_streams(const Context& ctx, const Enter& op, size_t token,
                      const TensorView& streams) {
  const size_t n = op.settings.stream_count, width = streams.shape(-1);
  const TensorView& weights = op.weights ? ctx[op.weights] : ctx[op.pre];
  const auto for_each_term = [&](const auto& add) {
    for (size_t i = token * n; i < (token + 1) * n; ++i) {
      add(get_float_pointer(streams, i * width), load_float(weights, i));
    }
  };
  float sum_squares = 0;
  sum_in_blocks(ctx.kernels, width, for_each_term, [&](const float* sum, int first, int count) {
    if (op.y) store_floats(ctx.kernels, sum, count, ctx[op.y], token * width + first);
    if (op.normed)
      sum_squares += ctx.kernels.dot(get_float_pointer(sum), get_float_pointer(sum), count);
  });
  if (!op.normed) return;
  const float factor = 1 / std::sqrt(sum_squares / width + op.settings.norm_eps);
  sum_in_blocks(ctx.kernels, width, for_each_term, [&](float* sum, int first, int count) {
    ctx.kernels.scale_row(sum, count, factor, get_float_pointer(ctx[op.norm_weight], first), {});
    store_floats(ctx.kernels, sum, count, ctx[op.normed], token * width + first);
  });
}

// Expands, packs and reduces each token in one pass, while it is in cache.
void enter_with_projection(const Context& ctx, const Enter& op, Range tokens) {
  const TensorView& streams = op.expand ? ctx[op.expand->new_streams] : ctx[op.streams];
  const size_t width = streams.shape(-1), flat_size = op.settings.stream_count * width;
  const ScratchRows packed(ctx, tokens.count, flat_size),
      mixes(ctx, tokens.count, op.get_mix_size());
  std::vector<float> sum_squares(tokens.count);
  for_each_row(tokens.count, flat_size, [&](size_t t) {
    const size_t token = tokens.first + t;
    if (op.expand)
      expand_streams(ctx, *op.expand, token,
                     get_float_pointer(ctx[op.expand->block], token * width));
    const FloatPointer flat = get_float_pointer(streams, token * flat_size);
    ctx.kernels.pack_input(flat, 1, {},
                           {packed[t], op.projection->format, static_cast<int>(flat_size)});
    sum_squares[t] = ctx.kernels.dot(flat, flat, flat_size);
  });
  project_pairs(ctx, *op.projection, TileSchedule(std::vector(tokens.count, 0)), packed,
                get_output_rows(mixes));
  for_each_row(tokens.count, flat_size, [&](size_t t) {
    const float factor = 1 / std::sqrt(sum_squares[t] / flat_size + op.settings.norm_eps);
    for (int m = 0; m < op.get_mix_size(); ++m) mixes[t][m] *= factor;
    split_mix(ctx, op, tokens.first + t, get_float_pointer(mixes[t]));
    collapse_streams(ctx, op, tokens.first + t, streams);
  });
}

}  // namespace

void eval(const Expand& op, const Context& ctx) {
  const size_t width = ctx[op.streams].shape(-1), flat_size = ctx[op.streams].shape(-2) * width;
  const size_t count = ctx[op.streams].size() / flat_size;
  if (!op.projection) {
    return for_each_row(count, flat_size, [&](size_t token) {
      expand_streams(ctx, op, token, get_float_pointer(ctx[op.block], token * width));
    });
  }
  for_each_dense_chunk(count, ctx[op.block].shape(-1) + width, [&](Range tokens) {
    const ScratchRows matmul_rows(ctx, tokens.count, width);
    project_rows(ctx, *op.projection, get_token_rows(ctx[op.block], tokens), tokens.count,
                 get_output_rows(matmul_rows));
    for_each_row(tokens.count, flat_size, [&](size_t t) {
      store_floats(ctx.kernels, matmul_rows[t], width, ctx[op.matmul_output],
                   (tokens.first + t) * width);
      expand_streams(ctx, op, tokens.first + t, get_float_pointer(matmul_rows[t]));
    });
  });
}

void eval(const Enter& op, const Context& ctx) {
  constexpr size_t kWorkPerMix = 64;
  if (op.pre && !op.comb) return compute_head_weights(ctx, op, ctx[op.pre]);
  const size_t n = op.settings.stream_count,
               flat_size = op.streams ? n * ctx[op.streams].shape(-1) : 0;
  const size_t count = (op.weights ? ctx[op.weights] : ctx[op.pre]).size() / n;
  if (op.projection) {
    return for_each_dense_chunk(count, flat_size + op.get_mix_size(),
                                [&](Range tokens) { enter_with_projection(ctx, op, tokens); });
  }
  for_each_row(count, flat_size + kWorkPerMix * op.get_mix_size(), [&](size_t token) {
    if (op.mix)
      split_mix(ctx, op, token, get_float_pointer(ctx[op.mix], token * op.get_mix_size()));
    if (op.streams) collapse_streams(ctx, op, token, ctx[op.streams]);
  });
}

}  // namespace moe_core::cpu
