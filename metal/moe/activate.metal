// out[i] = activation(gate[rows[i]], up[rows[i]]); only `up` is required. One threadgroup per row.
// With kRowScale, each row is divided by the power of two, written to `row_scales`, that brings its
// largest magnitude into [1/8, 1/4). A float16 GEMM of such rows stays within float16's range.

inline float4 compute_values(MatmulOutput gate, MatmulOutput up, long row, long slot, int column,
                             const constant ActivateParameters& p) {
  float4 values = load_matmul_output<Config::Up>(up, row, slot, p.width, column);
  const float4 gates =
      Config::kGated ? load_matmul_output<Config::Gate>(gate, row, slot, p.width, column) : values;
  for (int i = 0; i < 4; ++i)
    values[i] = activate<Config::kActivation, Config::kGated>(gates[i], values[i], p.activation);
  return values;
}

[[kernel]] void moe_activate(
    const device uchar* gate_values [[buffer(0)]],
    const device uchar* gate_row_scales [[buffer(1)]],
    const device uchar* gate_global_scale [[buffer(2)]],
    const device uchar* gate_bias [[buffer(3)]], const device uchar* up_values [[buffer(4)]],
    const device uchar* up_row_scales [[buffer(5)]],
    const device uchar* up_global_scale [[buffer(6)]], const device uchar* up_bias [[buffer(7)]],
    const device int* rows [[buffer(8)]], const device int* slots [[buffer(9)]],
    device uchar* out [[buffer(10)]], device float* row_scales [[buffer(11)]],
    const constant ActivateParameters& p [[buffer(12)]],
    uint threadgroup_index [[threadgroup_position_in_grid]],
    uint simdgroup_count [[simdgroups_per_threadgroup]],
    uint simd_index [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float maxima[kMaxSimdgroups];
  const MatmulOutput gate = {gate_values, gate_row_scales, gate_global_scale, gate_bias};
  const MatmulOutput up = {up_values, up_row_scales, up_global_scale, up_bias};
  const long index = threadgroup_index;
  const long row = Config::kRow == kNone ? index : rows[index];
  const long slot = Config::kSlot == kNone ? 0 : slots[index];
  const int first = 4 * int(simd_index * kSimdWidth + lane);
  const int stride = 4 * int(simdgroup_count * kSimdWidth);
  float factor = 1.0f;
  if (Config::kRowScale != kNone) {
    float maximum = 1e-30f;  // Keeps the scale of a row of zeros normal.
    for (int column = first; column < p.width; column += stride) {
      const float4 values = compute_values(gate, up, row, slot, column, p);
      for (int i = 0; i < 4; ++i) maximum = clamp_min(maximum, fabs(values[i]));
    }
    maximum = simd_max(maximum);
    if (lane == 0) maxima[simd_index] = maximum;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint s = 0; s < simdgroup_count; ++s) maximum = clamp_min(maximum, maxima[s]);
    // The mask keeps the exponent. The clamp keeps the reciprocal normal.
    const float scale =
        8.0f * as_type<float>(as_type<uint>(clamp_max(maximum, 1e37f)) & 0x7f800000u);
    if (first == 0) row_scales[index] = scale;
    factor = 1.0f / scale;
  }
  for (int column = first; column < p.width; column += stride) {
    store_float4<Config::kOut>(out, index * p.width + column, p.width - column,
                               compute_values(gate, up, row, slot, column, p) * factor);
  }
}
