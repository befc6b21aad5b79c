// A stable counting sort of the pairs by slot. Threadgroup s places the pairs of slot s, and one
// more places the invalid pairs last. Each thread scans a contiguous range of pairs.
//
//   x_rows[i]        pair / top_k, for the pair at sorted position i.
//   slots[i]         Its slot. Invalid pairs get the last one, since MLX's GEMM needs valid slots.
//   tile_sizes[i]    The size of the M tile that starts at i, or 0.
//   positions[pair]  The pair's sorted position, or -1 if it is invalid.

[[kernel]] void moe_sort_pairs(const device uchar* ids [[buffer(0)]],
                               const device uchar* slot_map [[buffer(1)]],
                               device int* x_rows [[buffer(2)]], device int* slots [[buffer(3)]],
                               device int* tile_sizes [[buffer(4)]],
                               device int* positions [[buffer(5)]],
                               const constant RoutingShape& p [[buffer(6)]],
                               uint threadgroup_index [[threadgroup_position_in_grid]],
                               uint simdgroup_count [[simdgroups_per_threadgroup]],
                               uint simd_index [[simdgroup_index_in_threadgroup]],
                               uint lane [[thread_index_in_simdgroup]]) {
  threadgroup int lower_counts[kMaxSimdgroups * kSimdWidth];
  threadgroup int equal_counts[kMaxSimdgroups * kSimdWidth];
  const int thread_index = int(simd_index * kSimdWidth + lane);
  const int thread_count = int(simdgroup_count * kSimdWidth);
  const int range_size = (p.pair_count + thread_count - 1) / thread_count;
  const int range_end = min((thread_index + 1) * range_size, p.pair_count);
  const bool is_valid = threadgroup_index < p.slot_count;
  const uint key = is_valid ? threadgroup_index : ~0u;  // An invalid slot, -1, is the largest key.
  int lower_count = 0;
  int equal_count = 0;
  for (int pair = thread_index * range_size; pair < range_end; ++pair) {
    const uint slot = uint(get_slot<Config::kId, Config::kSlot>(ids, slot_map, p, pair));
    lower_count += int(slot < key);
    equal_count += int(slot == key);
  }
  lower_counts[thread_index] = lower_count;
  equal_counts[thread_index] = equal_count;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (equal_count == 0) return;

  int start = 0;
  int size = 0;
  int rank = 0;
  for (int i = 0; i < thread_count; ++i) {
    if (i == thread_index) rank = size;
    start += lower_counts[i];
    size += equal_counts[i];
  }
  for (int pair = thread_index * range_size; pair < range_end; ++pair) {
    if (uint(get_slot<Config::kId, Config::kSlot>(ids, slot_map, p, pair)) != key) continue;
    const bool starts_tile = is_valid && rank % kTokensPerSimdgroup == 0;
    x_rows[start + rank] = pair / p.top_k;
    slots[start + rank] = int(threadgroup_index) - int(!is_valid);
    tile_sizes[start + rank] = starts_tile ? min(int(kTokensPerSimdgroup), size - rank) : 0;
    positions[pair] = is_valid ? start + rank : -1;
    ++rank;
  }
}
