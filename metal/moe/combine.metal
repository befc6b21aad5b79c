// out = sum(scale * scores * pairs) + sigmoid(x . shared_gate) * shared + residual, in that order.
// One threadgroup per token. With kSlot, `ids` holds each pair's row in `pairs`, and `slots` each
// row's expert. Otherwise `ids` holds each pair's expert.

[[kernel]] void moe_combine(
    const device uchar* pair_values [[buffer(0)]],
    const device uchar* pair_row_scales [[buffer(1)]],
    const device uchar* pair_global_scale [[buffer(2)]],
    const device uchar* pair_bias [[buffer(3)]], const device uchar* scores [[buffer(4)]],
    const device uchar* ids [[buffer(5)]], const device int* slots [[buffer(6)]],
    const device uchar* shared_values [[buffer(7)]],
    const device uchar* shared_row_scales [[buffer(8)]],
    const device uchar* shared_global_scale [[buffer(9)]],
    const device uchar* shared_bias [[buffer(10)]], const device uchar* x [[buffer(11)]],
    const device uchar* shared_gate [[buffer(12)]], const device uchar* residual [[buffer(13)]],
    device uchar* out [[buffer(14)]], const constant CombineParameters& p [[buffer(15)]],
    uint threadgroup_index [[threadgroup_position_in_grid]],
    uint threadgroup_count [[threadgroups_per_grid]],
    uint simdgroup_count [[simdgroups_per_threadgroup]],
    uint simd_index [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float gate_value[1];
  const MatmulOutput pairs = {pair_values, pair_row_scales, pair_global_scale, pair_bias};
  const MatmulOutput shared = {shared_values, shared_row_scales, shared_global_scale, shared_bias};
  const int width = p.width;
  for (long token = threadgroup_index; token < p.token_count; token += threadgroup_count) {
    float shared_weight = 1.0f;
    if (Config::kSharedGate != kNone) {
      if (simd_index == 0) {
        const float logit = compute_dot<Config::kX, Config::kSharedGate>(
            x, token * width, shared_gate, 0, width, lane);
        if (lane == 0) gate_value[0] = sigmoid(logit);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      shared_weight = gate_value[0];
      // All threads must read gate_value before the next token overwrites it.
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    for (int column = 4 * int(simd_index * kSimdWidth + lane); column < width;
         column += 4 * int(simdgroup_count * kSimdWidth)) {
      float4 sums = 0.0f;
      for (long pair = token * p.top_k; pair < (token + 1) * p.top_k; ++pair) {
        const long id = Config::kId == kNone ? 0 : load_index<Config::kId>(ids, pair, p.id_count);
        if (id < 0) continue;
        const float4 values = load_matmul_output<Config::Pairs>(
            pairs, Config::kSlot == kNone ? pair : id, Config::kSlot == kNone ? id : slots[id],
            width, column);
        sums = fma4(p.scale * load_score<Config::kScore>(scores, pair), values, sums);
      }
      if (Config::Shared::kValues != kNone)
        sums = fma4(shared_weight,
                    load_matmul_output<Config::Shared>(shared, token, 0, width, column), sums);
      if (Config::kResidual != kNone)
        sums += load_float4<Config::kResidual>(residual, token * width + column, width - column);
      store_float4<Config::kOut>(out, token * width + column, width - column, sums);
    }
  }
}
