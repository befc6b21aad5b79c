// Top-k expert selection. One threadgroup, of one simdgroup, per token.

[[kernel]] void moe_route(const device uchar* logits [[buffer(0)]],
                          const device uchar* bias [[buffer(1)]], device int* ids [[buffer(2)]],
                          device float* scores [[buffer(3)]],
                          const constant RouteParameters& p [[buffer(4)]],
                          uint threadgroup_index [[threadgroup_position_in_grid]],
                          uint threadgroup_count [[threadgroups_per_grid]],
                          uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float keys[kMaxExperts];
  threadgroup float group_scores[kMaxGroups];
  for (long token = threadgroup_index; token < p.token_count; token += threadgroup_count) {
    const LogitRow row = make_logit_row(logits, token, p, true, int(lane));
    compute_keys(row, bias, p, keys, group_scores, int(lane));
    write_routing(row, p, keys, ids + token * p.top_k, scores + token * p.top_k, int(lane));
  }
}
