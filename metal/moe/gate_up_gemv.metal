// For one token: hidden[pair] = activation(gate(x), up(x)). A simdgroup computes four rows of one
// pair, and the shared expert's threadgroups follow the routed experts'. With logits instead of
// ids, each threadgroup selects its own expert, which saves the dispatch of moe_route.
//
// Threadgroup 0 instead computes what only moe_down_gemv needs: the routing and the shared gate.

// M provides the formats Gate and Up, kActivation and kGated.
template <typename M>
inline void write_hidden(WeightMatrix gate, WeightMatrix up, const constant MlpShape& shape,
                         int slot, int tile, const device uchar* x, device float* out, uint lane) {
  const int first_row = tile * kRowsPerSimdgroup;
  if (slot < 0 || first_row >= shape.up.row_count) return;
  const float g = M::kGated ? compute_gemv<typename M::Gate, Config::kX>(gate, shape.gate, slot,
                                                                         first_row, x, 0, lane)
                            : 0.0f;
  const float u =
      compute_gemv<typename M::Up, Config::kX>(up, shape.up, slot, first_row, x, 0, lane);
  if (int(lane) < min(int(kRowsPerSimdgroup), shape.up.row_count - first_row))
    out[first_row + int(lane)] = activate<M::kActivation, M::kGated>(g, u, shape.activation);
}

[[kernel]] void moe_gate_up_gemv(
    const device uchar* x [[buffer(0)]], const device uchar* ids_or_logits [[buffer(1)]],
    const device uchar* slot_map_or_bias [[buffer(2)]],
    const device uchar* shared_gate [[buffer(3)]], const device uchar* gate_weight [[buffer(4)]],
    const device uchar* gate_scales [[buffer(5)]], const device uchar* gate_offsets [[buffer(6)]],
    const device uchar* gate_global_scale [[buffer(7)]],
    const device uchar* gate_bias [[buffer(8)]], const device uchar* up_weight [[buffer(9)]],
    const device uchar* up_scales [[buffer(10)]], const device uchar* up_offsets [[buffer(11)]],
    const device uchar* up_global_scale [[buffer(12)]], const device uchar* up_bias [[buffer(13)]],
    const device uchar* shared_gate_weight [[buffer(14)]],
    const device uchar* shared_gate_scales [[buffer(15)]],
    const device uchar* shared_gate_offsets [[buffer(16)]],
    const device uchar* shared_gate_global_scale [[buffer(17)]],
    const device uchar* shared_gate_bias [[buffer(18)]],
    const device uchar* shared_up_weight [[buffer(19)]],
    const device uchar* shared_up_scales [[buffer(20)]],
    const device uchar* shared_up_offsets [[buffer(21)]],
    const device uchar* shared_up_global_scale [[buffer(22)]],
    const device uchar* shared_up_bias [[buffer(23)]], device float* hidden [[buffer(24)]],
    device float* shared_hidden [[buffer(25)]], device float* shared_gate_value [[buffer(26)]],
    device int* routed_ids [[buffer(27)]], device float* routed_scores [[buffer(28)]],
    const constant GateUpParameters& p [[buffer(29)]],
    uint threadgroup_index [[threadgroup_position_in_grid]],
    uint simdgroup_count [[simdgroups_per_threadgroup]],
    uint simd_index [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float keys[Config::kLogits == kNone ? 1 : kMaxGemvExperts];
  threadgroup float group_scores[Config::kLogits == kNone ? 1 : kMaxGroups];
  threadgroup int selected_id[1];
  const int simdgroups = int(simdgroup_count);
  const int blocks_per_pair = (get_tile_count(p.routed.up.row_count) + simdgroups - 1) / simdgroups;
  const int block = int(threadgroup_index) - 1;
  const int shared_block = block - p.routing.top_k * blocks_per_pair;
  if (Config::kHasShared && shared_block >= 0) {
    write_hidden<Config::Shared>({shared_gate_weight, shared_gate_scales, shared_gate_offsets,
                                  shared_gate_global_scale, shared_gate_bias},
                                 {shared_up_weight, shared_up_scales, shared_up_offsets,
                                  shared_up_global_scale, shared_up_bias},
                                 p.shared, 0, shared_block * simdgroups + int(simd_index), x,
                                 shared_hidden, lane);
    return;
  }

  const int pair = block / blocks_per_pair;
  if (Config::kLogits != kNone && simd_index == 0) {
    const bool needs_scores = block < 0 || !p.route.ranks_logits;
    const LogitRow row = make_logit_row(ids_or_logits, 0, p.route, needs_scores, int(lane));
    compute_keys(row, slot_map_or_bias, p.route, keys, group_scores, int(lane));
    if (block < 0) {
      write_routing(row, p.route, keys, routed_ids, routed_scores, int(lane));
      return;
    }
    int id = 0;
    for (int s = 0; s <= pair; ++s) id = pop_best_expert(keys, p.route.expert_count, int(lane));
    if (lane == 0) selected_id[0] = id;
  }
  if (block < 0) {
    if (Config::kSharedGate == kNone || simd_index != 1) return;
    const float logit = compute_dot<Config::kX, Config::kSharedGate>(
        x, 0, shared_gate, 0, Config::Routed::Up::kColumnCount, lane);
    if (lane == 0) shared_gate_value[0] = sigmoid(logit);
    return;
  }

  if (Config::kLogits != kNone) threadgroup_barrier(mem_flags::mem_threadgroup);
  const int slot = Config::kLogits != kNone ? selected_id[0]
                                            : get_slot<Config::kId, Config::kSlot>(
                                                  ids_or_logits, slot_map_or_bias, p.routing, pair);
  write_hidden<Config::Routed>(
      {gate_weight, gate_scales, gate_offsets, gate_global_scale, gate_bias},
      {up_weight, up_scales, up_offsets, up_global_scale, up_bias}, p.routed, slot,
      block % blocks_per_pair * simdgroups + int(simd_index), x,
      hidden + pair * p.routed.up.row_count, lane);
}
