// Splits a mix into pre, post and comb, and sums the streams; each stage is enabled by its
// operands. One threadgroup per token. Without kMix, `mixes` holds the partial sums from hyper_mix.

inline float load_mix(const device uchar* mixes, const constant EnterParameters& p, long token,
                      int m) {
  if (Config::kMix != kNone) return load_float<Config::kMix>(mixes, token * p.mix_size + m);
  float sum = 0.0f;
  float sum_squares = 0.0f;
  for (long slice = token * p.slice_count; slice < (token + 1) * p.slice_count; ++slice) {
    sum += load_float<kFloat32>(mixes, slice * (p.mix_size + 1) + m);
    sum_squares += load_float<kFloat32>(mixes, slice * (p.mix_size + 1) + p.mix_size);
  }
  return sum *
         inverse_sqrt(sum_squares / float(p.streams.stream_count * p.streams.width) + p.norm_eps);
}

inline void normalize_row(thread float* row, float epsilon) {
  float sum = 0.0f;
  for (int j = 0; j < kMaxStreams; ++j) sum += row[j];
  const float factor = 1.0f / (sum + epsilon);
  for (int j = 0; j < kMaxStreams; ++j) row[j] *= factor;
}

// Lane i holds row i, zero-padded. Lanes beyond the last row repeat it and are excluded from the
// column sums.
inline void run_sinkhorn(const threadgroup float* logits, const constant EnterParameters& p,
                         int lane, device float* comb) {
  const int n = p.streams.stream_count;
  const threadgroup float* lane_logits = logits + min(lane, n - 1) * n;
  float max_logit = lane_logits[0];
  for (int j = 1; j < n; ++j) max_logit = clamp_min(max_logit, lane_logits[j]);
  float row[kMaxStreams];
  for (int j = 0; j < kMaxStreams; ++j)
    row[j] = j < n ? precise::exp(lane_logits[j] - max_logit) : 0.0f;
  normalize_row(row, 0.0f);
  for (int j = 0; j < kMaxStreams; ++j) row[j] += j < n ? p.eps : 0.0f;
  for (int i = 0; i < p.iterations; ++i) {
    if (i > 0) normalize_row(row, p.eps);
#pragma unroll
    for (int j = 0; j < kMaxStreams; ++j) {
      if (j < n) row[j] /= simd_sum(lane < n ? row[j] : 0.0f) + p.eps;
    }
  }
  for (int j = 0; j < kMaxStreams; ++j) {
    if (lane < n && j < n) comb[lane * n + j] = row[j];
  }
}

inline float4 collapse_float4(const device uchar* streams, const threadgroup float* weights,
                              const constant StreamsShape& shape, long token, int column) {
  float4 sums = 0.0f;
  for (int i = 0; i < shape.stream_count; ++i) {
    const long first = (token * shape.stream_count + i) * shape.width + column;
    const float4 values = load_float4<Config::kStreams>(streams, first, shape.width - column);
    sums = fma4(weights[i], values, sums);
  }
  return sums;
}

[[kernel]] void hyper_enter(
    const device uchar* mixes [[buffer(0)]], const device uchar* scale [[buffer(1)]],
    const device uchar* base [[buffer(2)]], const device uchar* streams [[buffer(3)]],
    const device uchar* input_weights [[buffer(4)]], const device uchar* norm_weight [[buffer(5)]],
    device uchar* y [[buffer(6)]], device uchar* normed [[buffer(7)]],
    device float* pre [[buffer(8)]], device float* post [[buffer(9)]],
    device float* comb [[buffer(10)]], const constant EnterParameters& p [[buffer(11)]],
    uint threadgroup_index [[threadgroup_position_in_grid]],
    uint threadgroup_count [[threadgroups_per_grid]],
    uint simdgroup_count [[simdgroups_per_threadgroup]],
    uint simd_index [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float weights[kMaxStreams];
  threadgroup float comb_logits[kMaxStreams * kMaxStreams];
  threadgroup float partial_squares[kMaxSimdgroups];
  const int n = p.streams.stream_count;
  const int width = p.streams.width;
  const int thread_index = int(simd_index * kSimdWidth + lane);
  const int thread_count = int(simdgroup_count * kSimdWidth);
  for (long token = threadgroup_index; token < p.streams.token_count; token += threadgroup_count) {
    for (int m = thread_index; Config::kScale != kNone && m < p.mix_size; m += thread_count) {
      const float logit =
          fma(load_mix(mixes, p, token, m), load_float<Config::kScale>(scale, min(m / n, 2)),
              load_float<Config::kBase>(base, m));
      if (m < n) {
        weights[m] = sigmoid(logit) + p.eps;
        pre[token * n + m] = weights[m];
      } else if (m < 2 * n) {
        post[token * n + m - n] = 2.0f * sigmoid(logit);
      } else {
        comb_logits[m - 2 * n] = logit;
      }
    }
    if (Config::kWeights != kNone && thread_index < n) {
      weights[thread_index] = load_float<Config::kWeights>(input_weights, token * n + thread_index);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (Config::kHasComb && simd_index == 0)
      run_sinkhorn(comb_logits, p, int(lane), comb + token * n * n);

    float sum_squares = 0.0f;
    for (int column = 4 * thread_index; column < width; column += 4 * thread_count) {
      const float4 sums = collapse_float4(streams, weights, p.streams, token, column);
      if (Config::kHasY)
        store_float4<Config::kStreams>(y, token * width + column, width - column, sums);
      sum_squares += dot(sums, sums);
    }
    if (Config::kNormWeight != kNone) {
      sum_squares = simd_sum(sum_squares);
      if (lane == 0) partial_squares[simd_index] = sum_squares;
      threadgroup_barrier(mem_flags::mem_threadgroup);
      sum_squares = 0.0f;
      for (uint s = 0; s < simdgroup_count; ++s) sum_squares += partial_squares[s];
      const float factor = inverse_sqrt(sum_squares / float(width) + p.norm_eps);
      for (int column = 4 * thread_index; column < width; column += 4 * thread_count) {
        const float4 sums = collapse_float4(streams, weights, p.streams, token, column);
        const float4 norm_weights =
            load_float4<Config::kNormWeight>(norm_weight, column, width - column);
        store_float4<Config::kStreams>(normed, token * width + column, width - column,
                                       sums * factor * norm_weights);
      }
    }
    // All threads must finish reading threadgroup memory before the next token overwrites it.
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}
