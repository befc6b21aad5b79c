// Split-K GEMV for the mix, which has few rows and many columns; hyper_enter reduces the partial
// sums. One threadgroup handles one K slice of one token's flattened streams, and first expands it
// if there is a block. Each simdgroup then computes four rows, or the sum of squares.

[[kernel]] void hyper_mix(
    const device uchar* block [[buffer(0)]], const device uchar* add [[buffer(1)]],
    const device uchar* streams [[buffer(2)]], const device uchar* post [[buffer(3)]],
    const device uchar* comb [[buffer(4)]], device uchar* new_streams [[buffer(5)]],
    const device uchar* weight [[buffer(6)]], const device uchar* scales [[buffer(7)]],
    const device uchar* offsets [[buffer(8)]], const device uchar* global_scale [[buffer(9)]],
    const device uchar* bias [[buffer(10)]], device uchar* partial_sums [[buffer(11)]],
    const constant ExpandParameters& p [[buffer(12)]],
    uint threadgroup_index [[threadgroup_position_in_grid]],
    uint threadgroup_count [[threadgroups_per_grid]],
    uint simdgroup_count [[simdgroups_per_threadgroup]],
    uint simd_index [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  const Expansion expansion = {add, streams, post, comb, new_streams};
  const WeightMatrix matrix = {weight, scales, offsets, global_scale, bias};
  const int width = p.streams.width;
  const int row_count = p.matrix.row_count;
  const int column_count = Config::Weights::kColumnCount;
  const int slice_count = (column_count + kMixSliceSize - 1) / kMixSliceSize;
  for (long work_item = threadgroup_index; work_item < p.streams.token_count * slice_count;
       work_item += threadgroup_count) {
    const long token = work_item / slice_count;
    const int first = int(work_item % slice_count) * kMixSliceSize;
    const int end = min(first + kMixSliceSize, column_count);
    const device uchar* flat = streams;
    if (Config::kBlock != kNone) {
      const int count = width % 4 == 0 ? 4 : 1;  // A vector must not span two streams.
      const int stride = count * int(simdgroup_count * kSimdWidth);
      for (int i = first + count * int(simd_index * kSimdWidth + lane); i < end; i += stride) {
        const float4 values = load_float4<Config::kBlock>(block, token * width + i % width, count);
        expand_float4(expansion, p.streams, token, i / width, i % width, count, values);
      }
      threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);
      flat = new_streams;
    }

    const long out_offset = work_item * (row_count + 1);
    for (int tile = int(simd_index); tile <= get_tile_count(row_count);
         tile += int(simdgroup_count)) {
      const int row = tile * kRowsPerSimdgroup;
      if (row < row_count) {
        const float sum = compute_gemv<Config::Weights, Config::kStreams>(
            matrix, p.matrix, 0, row, flat, token, lane, first, end);
        if (int(lane) < min(int(kRowsPerSimdgroup), row_count - row))
          store_float<kFloat32>(partial_sums, out_offset + row + int(lane), sum);
        continue;
      }
      float sum_squares = 0.0f;
      for (int i = first + 4 * int(lane); i < end; i += 4 * kSimdWidth) {
        const float4 values =
            load_float4<Config::kStreams>(flat, token * column_count + i, end - i);
        sum_squares += dot(values, values);
      }
      sum_squares = simd_sum(sum_squares);
      if (lane == 0) store_float<kFloat32>(partial_sums, out_offset + row_count, sum_squares);
    }
  }
}
