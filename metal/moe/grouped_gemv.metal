// out[i] = residual[i] + scale * activation(gate(x[i]), up(x[i])); only `up` is required. A
// simdgroup computes four weight rows for an M tile of up to kTileSize consecutive inputs. With
// kSlot, the inputs are pairs in the order of moe_sort_pairs, and a tile has one expert.

[[kernel]] void moe_grouped_gemv(
    const device uchar* x [[buffer(0)]], const device int* x_rows [[buffer(1)]],
    const device int* slots [[buffer(2)]], const device int* tile_sizes [[buffer(3)]],
    const device uchar* residual [[buffer(4)]], const device uchar* gate_weight [[buffer(5)]],
    const device uchar* gate_scales [[buffer(6)]], const device uchar* gate_offsets [[buffer(7)]],
    const device uchar* gate_global_scale [[buffer(8)]],
    const device uchar* gate_bias [[buffer(9)]], const device uchar* up_weight [[buffer(10)]],
    const device uchar* up_scales [[buffer(11)]], const device uchar* up_offsets [[buffer(12)]],
    const device uchar* up_global_scale [[buffer(13)]], const device uchar* up_bias [[buffer(14)]],
    device uchar* out [[buffer(15)]], const constant GroupedParameters& p [[buffer(16)]],
    uint threadgroup_index [[threadgroup_position_in_grid]],
    uint simdgroup_count [[simdgroups_per_threadgroup]],
    uint simd_index [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  typedef Config::Mlp Mlp;
  const int width = p.mlp.up.row_count;
  const int work_item = int(threadgroup_index * simdgroup_count + simd_index);
  const int first_row = work_item % get_tile_count(width) * kRowsPerSimdgroup;
  const int first =
      work_item / get_tile_count(width) * (Config::kSlot == kNone ? Config::kTileSize : 1);
  if (first >= p.input_count) return;
  const int count =
      Config::kSlot == kNone ? min(Config::kTileSize, p.input_count - first) : tile_sizes[first];
  if (count == 0) return;
  const int slot = Config::kSlot == kNone ? 0 : slots[first];
  constexpr bool kGathers = Config::kXRow != kNone;
  if (kGathers) x_rows += first;
  if (!kGathers) x += long(first) * Mlp::Up::kColumnCount * get_float_size(Config::kX);

  const float g = Mlp::kGated
                      ? compute_gemv_tile<Mlp::Gate, Config::kX, Config::kTileSize, kGathers>(
                            {gate_weight, gate_scales, gate_offsets, gate_global_scale, gate_bias},
                            p.mlp.gate, slot, first_row, x, x_rows, count, lane)
                      : 0.0f;
  const float u = compute_gemv_tile<Mlp::Up, Config::kX, Config::kTileSize, kGathers>(
      {up_weight, up_scales, up_offsets, up_global_scale, up_bias}, p.mlp.up, slot, first_row, x,
      x_rows, count, lane);
  const int t = int(lane) / kRowsPerSimdgroup;
  const int row = first_row + int(lane) % kRowsPerSimdgroup;
  if (t >= count || row >= width) return;
  const long index = long(first + t) * width + row;
  float value = activate<Mlp::kActivation, Mlp::kGated>(g, u, p.mlp.activation) * p.scale;
  if (Config::kResidual != kNone) value += load_float<Config::kResidual>(residual, index);
  store_float<Config::kOut>(out, index, value);
}
