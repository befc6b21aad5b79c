// out[b] = snapshots[b, keep[b] - 1], or initial[b] if keep[b] <= 0. One threadgroup per block.
// Elements are copied as integers, so the copy is bitwise exact.

[[kernel]] void delta_rollback(const device uchar* initial [[buffer(0)]],
                               const device uchar* snapshots [[buffer(1)]],
                               const device uchar* keep [[buffer(2)]],
                               device uchar* out [[buffer(3)]],
                               const constant RollbackParameters& p [[buffer(4)]],
                               uint threadgroup_index [[threadgroup_position_in_grid]],
                               uint threadgroup_count [[threadgroups_per_grid]],
                               uint simdgroup_count [[simdgroups_per_threadgroup]],
                               uint thread_index [[thread_position_in_threadgroup]]) {
  for (long work_item = threadgroup_index; work_item < p.work_item_count;
       work_item += threadgroup_count) {
    const long sequence = work_item / p.block_count;
    const long first = work_item % p.block_count * kCopyBlockSize;
    const long requested_count = load_integer<Config::kKeep>(keep, sequence);
    const long keep_count = requested_count < p.token_count ? requested_count : p.token_count;
    const device uchar* source = keep_count > 0 ? snapshots : initial;
    const long source_offset =
        (keep_count > 0 ? sequence * p.token_count + keep_count - 1 : sequence) * p.state_size;
    const long out_offset = sequence * p.state_size;
    for (long i = first + thread_index; i < first + kCopyBlockSize && i < p.state_size;
         i += simdgroup_count * kSimdWidth) {
      if (Config::kBytes == 2) {
        ((device ushort*)out)[out_offset + i] = ((const device ushort*)source)[source_offset + i];
      } else {
        ((device uint*)out)[out_offset + i] = ((const device uint*)source)[source_offset + i];
      }
    }
  }
}
