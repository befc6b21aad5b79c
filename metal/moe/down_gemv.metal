// out[token] = the weighted sum of down(hidden[pair]) and the shared expert's output, plus the
// residual. One threadgroup computes four columns of one token, and its simdgroups split the pairs.
// The sum has moe_combine's order, so the GEMV and grouped paths are bitwise identical.

[[kernel]] void moe_down_gemv(
    const device uchar* hidden [[buffer(0)]], const device uchar* ids [[buffer(1)]],
    const device uchar* slot_map [[buffer(2)]], const device uchar* scores [[buffer(3)]],
    const device uchar* shared_hidden [[buffer(4)]],
    const device uchar* shared_gate_value [[buffer(5)]], const device uchar* residual [[buffer(6)]],
    const device uchar* down_weight [[buffer(7)]], const device uchar* down_scales [[buffer(8)]],
    const device uchar* down_offsets [[buffer(9)]],
    const device uchar* down_global_scale [[buffer(10)]],
    const device uchar* down_bias [[buffer(11)]], const device uchar* shared_weight [[buffer(12)]],
    const device uchar* shared_scales [[buffer(13)]],
    const device uchar* shared_offsets [[buffer(14)]],
    const device uchar* shared_global_scale [[buffer(15)]],
    const device uchar* shared_bias [[buffer(16)]], device uchar* out [[buffer(17)]],
    const constant DownParameters& p [[buffer(18)]],
    uint threadgroup_index [[threadgroup_position_in_grid]],
    uint simdgroup_count [[simdgroups_per_threadgroup]],
    uint simd_index [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float values[kMaxGemvPairs + 1][kRowsPerSimdgroup];
  threadgroup float weights[kMaxGemvPairs + 1];
  const int width = p.routed.row_count;
  const int top_k = p.routing.top_k;
  const int token = int(threadgroup_index) / get_tile_count(width);
  const int first_row = int(threadgroup_index) % get_tile_count(width) * kRowsPerSimdgroup;
  for (int s = int(simd_index); s < top_k + Config::kHasShared; s += int(simdgroup_count)) {
    const int pair = token * top_k + s;
    float value = 0.0f;
    float weight = 0.0f;
    if (Config::kHasShared && s == top_k) {
      value = compute_gemv<Config::Shared, kFloat32>(
          {shared_weight, shared_scales, shared_offsets, shared_global_scale, shared_bias},
          p.shared, 0, first_row, shared_hidden, 0, lane);
      weight = load_score<Config::kSharedGate>(shared_gate_value, 0);
    } else {
      const int slot = get_slot<Config::kId, Config::kSlot>(ids, slot_map, p.routing, pair);
      if (slot >= 0) {
        value = compute_gemv<Config::Routed, kFloat32>(
            {down_weight, down_scales, down_offsets, down_global_scale, down_bias}, p.routed, slot,
            first_row, hidden, pair, lane);
        weight = load_score<Config::kScore>(scores, pair);
      }
    }
    if (lane < kRowsPerSimdgroup) values[s][lane] = value;
    if (lane == 0) weights[s] = weight;
    // A loop would keep the invariant parts of each address in a third more registers.
    if (Config::kHasOneRound) break;
  }

  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (simd_index > 0 || int(lane) >= min(int(kRowsPerSimdgroup), width - first_row)) return;
  const long index = long(token) * width + first_row + int(lane);
  float sum = 0.0f;
  for (int s = 0; s < top_k + Config::kHasShared; ++s) sum = fma(weights[s], values[s][lane], sum);
  if (Config::kResidual != kNone) sum += load_float<Config::kResidual>(residual, index);
  store_float<Config::kOut>(out, index, sum);
}
