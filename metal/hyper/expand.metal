// new_streams = post * (block + add) + comb^T streams. One thread computes four columns of one
// token. With kHasProjection, one simdgroup does: it first multiplies `block` by four weight rows,
// then each lane writes one column of one stream.

[[kernel]] void hyper_expand(
    const device uchar* block [[buffer(0)]], const device uchar* add [[buffer(1)]],
    const device uchar* streams [[buffer(2)]], const device uchar* post [[buffer(3)]],
    const device uchar* comb [[buffer(4)]], device uchar* new_streams [[buffer(5)]],
    const device uchar* weight [[buffer(6)]], const device uchar* scales [[buffer(7)]],
    const device uchar* offsets [[buffer(8)]], const device uchar* global_scale [[buffer(9)]],
    const device uchar* bias [[buffer(10)]], device uchar* matmul_output [[buffer(11)]],
    const constant ExpandParameters& p [[buffer(12)]], uint grid_index [[thread_position_in_grid]],
    uint grid_size [[threads_per_grid]], uint lane [[thread_index_in_simdgroup]]) {
  const Expansion expansion = {add, streams, post, comb, new_streams};
  const WeightMatrix matrix = {weight, scales, offsets, global_scale, bias};
  const uint threads_per_item = Config::kHasProjection ? uint(kSimdWidth) : 1u;
  const int width = p.streams.width;
  const int tile_count = get_tile_count(width);
  for (long work_item = grid_index / threads_per_item;
       work_item < p.streams.token_count * tile_count; work_item += grid_size / threads_per_item) {
    const long token = work_item / tile_count;
    const int column = int(work_item % tile_count) * 4;
    if (Config::kHasProjection) {
      const int index = column + int(lane) % kRowsPerSimdgroup;
      const int target = int(lane) / kRowsPerSimdgroup;
      const float4 value = compute_gemv<Config::Weights, Config::kBlock>(
          matrix, p.matrix, 0, column, block, token, lane);
      if (index >= width || target >= p.streams.stream_count) continue;
      if (target == 0) store_float<Config::kBlock>(matmul_output, token * width + index, value[0]);
      expand_float4(expansion, p.streams, token, target, index, 1, value);
      continue;
    }
    const float4 values =
        load_float4<Config::kBlock>(block, token * width + column, width - column);
    for (int target = 0; target < p.streams.stream_count; ++target) {
      expand_float4(expansion, p.streams, token, target, column, width - column, values);
    }
  }
}
