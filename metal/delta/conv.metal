// Causal convolution, SiLU and the L2 norm of q and k; also writes the window after each token. One
// simdgroup computes one head's channels of one token.

[[kernel]] void delta_conv(const device uchar* x [[buffer(0)]],
                           const device uchar* window [[buffer(1)]],
                           const device uchar* weight [[buffer(2)]],
                           device float* out [[buffer(3)]], device uchar* windows [[buffer(4)]],
                           const constant ConvParameters& p [[buffer(5)]],
                           uint grid_index [[thread_position_in_grid]],
                           uint grid_size [[threads_per_grid]],
                           uint lane [[thread_index_in_simdgroup]]) {
  const int window_size = p.tap_count - 1;
  for (long work_item = grid_index / kSimdWidth; work_item < p.work_item_count;
       work_item += grid_size / kSimdWidth) {
    const long token = work_item / p.block_count;
    const long sequence = token / p.token_count;
    const int token_in_sequence = int(token % p.token_count);
    const int block = int(work_item % p.block_count);
    const int first = block * p.block_size + int(lane);
    const int end = min((block + 1) * p.block_size, p.channel_count);
    float values[kHeadElementsPerLane];
    float sum_squares = 0.0f;
#pragma unroll
    for (int i = 0; i < kHeadElementsPerLane; ++i) {
      const int channel = first + i * kSimdWidth;
      float sum = 0.0f;
      for (int tap = 0; tap < p.tap_count && channel < end; ++tap) {
        const int lag = window_size - tap;
        const float input =
            lag <= token_in_sequence
                ? load_float<Config::kX>(x, (token - lag) * p.channel_count + channel)
                : load_float<Config::kWindow>(
                      window, (sequence * window_size + token_in_sequence + tap) * p.channel_count +
                                  channel);
        sum =
            fma(input, load_float<Config::kWeight>(weight, long(channel) * p.tap_count + tap), sum);
        if (tap == 0) continue;
        store_float<Config::kWindow>(
            windows, (token * window_size + tap - 1) * p.channel_count + channel, input);
      }
      values[i] = sum * sigmoid(sum);
      sum_squares = fma(values[i], values[i], sum_squares);
    }
    const float factor =
        block < p.normed_block_count ? inverse_sqrt(simd_sum(sum_squares) + p.eps) : 1.0f;
#pragma unroll
    for (int i = 0; i < kHeadElementsPerLane; ++i) {
      const int channel = first + i * kSimdWidth;
      if (channel < end) out[token * p.channel_count + channel] = values[i] * factor;
    }
  }
}
