// out = rms_norm(x) * norm_weight * silu(z), in the dtype of z. One simdgroup per row.

[[kernel]] void delta_gated_norm(
    const device float* x [[buffer(0)]], const device uchar* z [[buffer(1)]],
    const device uchar* norm_weight [[buffer(2)]], device uchar* out [[buffer(3)]],
    const constant NormParameters& p [[buffer(4)]], uint grid_index [[thread_position_in_grid]],
    uint grid_size [[threads_per_grid]], uint lane [[thread_index_in_simdgroup]]) {
  for (long row = grid_index / kSimdWidth; row < p.row_count; row += grid_size / kSimdWidth) {
    const long first = row * p.width;
    float sum_squares = 0.0f;
    for (int i = int(lane); i < p.width; i += kSimdWidth)
      sum_squares = fma(x[first + i], x[first + i], sum_squares);
    const float factor = inverse_sqrt(simd_sum(sum_squares) / float(p.width) + p.eps);
    for (int i = int(lane); i < p.width; i += kSimdWidth) {
      const float gate = load_float<Config::kZ>(z, first + i);
      const float normed = x[first + i] * factor * load_float<Config::kNormWeight>(norm_weight, i);
      store_float<Config::kZ>(out, first + i, normed * gate * sigmoid(gate));
    }
  }
}
