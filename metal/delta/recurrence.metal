// The gated delta rule. A simdgroup keeps four rows of one head's state in registers across all
// tokens, and its lanes split the key dimension. Every FMA is explicit and the state is rounded
// after each token, so a multi-token call is bitwise identical to a sequence of single-token calls.

enum : int { kVectorsPerLane = (Config::kKeyDim + 4 * kSimdWidth - 1) / (4 * kSimdWidth) };

inline float accumulate_dot(float4 a, float4 b, float sum) {
  for (int i = 0; i < 4; ++i) sum = fma(a[i], b[i], sum);
  return sum;
}

inline int get_column(int index, uint lane) { return 4 * (index * kSimdWidth + int(lane)); }

// The columns that remain from a lane's vector `index`: a constant for the usual head sizes.
inline int count_columns(int index, uint lane) {
  return Config::kKeyDim % (4 * kSimdWidth) == 0 ? 4 : Config::kKeyDim - get_column(index, lane);
}

// Loads one lane's fragment of a row, zero-padded.
template <int Type>
inline void load_fragment(const device uchar* data, long row, uint lane, thread float4* vectors) {
  for (int i = 0; i < kVectorsPerLane; ++i) {
    vectors[i] = load_float4<Type>(data, row * Config::kKeyDim + get_column(i, lane),
                                   count_columns(i, lane));
  }
}

[[kernel]] void delta_recurrence(
    const device uchar* queries [[buffer(0)]], const device uchar* keys [[buffer(1)]],
    const device uchar* values [[buffer(2)]], const device uchar* decays [[buffer(3)]],
    const device uchar* betas [[buffer(4)]], const device uchar* initial [[buffer(5)]],
    device uchar* out [[buffer(6)]], device uchar* states [[buffer(7)]],
    const constant RecurrenceParameters& p [[buffer(8)]],
    uint grid_index [[thread_position_in_grid]], uint grid_size [[threads_per_grid]],
    uint lane [[thread_index_in_simdgroup]]) {
  const int tile_count = get_tile_count(p.value_dim);
  for (long work_item = grid_index / kSimdWidth; work_item < p.work_item_count;
       work_item += grid_size / kSimdWidth) {
    const long head = work_item / tile_count;  // Flattened over sequences.
    const int first_row = int(work_item % tile_count) * kRowsPerSimdgroup;
    const int row_count = min(int(kRowsPerSimdgroup), p.value_dim - first_row);
    float4 state[kRowsPerSimdgroup][kVectorsPerLane];
    for (int r = 0; r < kRowsPerSimdgroup; ++r) {
      const long row = head * p.value_dim + first_row + min(r, row_count - 1);
      load_fragment<Config::kState>(initial, row, lane, state[r]);
    }

    long head_index = head / p.head_count * p.token_count * p.head_count + head % p.head_count;
    // Dividing once keeps a 64-bit division out of the loop.
    long key_row = head_index / p.heads_per_key_head;
    for (int token = 0; token < p.token_count;
         ++token, head_index += p.head_count, key_row += p.head_count / p.heads_per_key_head) {
      float4 q[kVectorsPerLane], k[kVectorsPerLane];
      load_fragment<Config::kQ>(queries, key_row, lane, q);
      load_fragment<Config::kK>(keys, key_row, lane, k);
      const long row = head_index * p.value_dim + first_row;
      const float4 v = load_float4<Config::kV>(values, row, row_count);
      const float decay = load_float<Config::kDecay>(decays, head_index);
      const float beta = load_float<Config::kBeta>(betas, head_index);

      float4 state_dot_k = 0.0f;
      for (int r = 0; r < kRowsPerSimdgroup; ++r) {
        for (int i = 0; i < kVectorsPerLane; ++i)
          state_dot_k[r] = accumulate_dot(state[r][i], k[i], state_dot_k[r]);
      }
      state_dot_k = simd_sum(state_dot_k);

      float4 state_dot_q = 0.0f;
#pragma unroll
      for (int r = 0; r < kRowsPerSimdgroup; ++r) {
        const float update = beta * fma(-decay, state_dot_k[r], v[r]);
#pragma unroll
        for (int i = 0; i < kVectorsPerLane; ++i) {
          const int count = count_columns(i, lane);
          float4 next = 0.0f;
          for (int j = 0; j < 4; ++j) {
            if (j < count) next[j] = fma(k[i][j], update, decay * state[r][i][j]);
            state[r][i][j] = round_to_type<Config::kState>(next[j]);
          }
          state_dot_q[r] = accumulate_dot(next, q[i], state_dot_q[r]);
          if (r >= row_count) continue;
          store_float4<Config::kState>(states, (row + r) * Config::kKeyDim + get_column(i, lane),
                                       count, next);
        }
      }
      state_dot_q = simd_sum(state_dot_q);
      if (lane == 0) store_float4<Config::kOut>(out, row, row_count, state_dot_q * p.scale);
    }
  }
}
