// For one token: logits = router(rms_norm(x)). A simdgroup computes four logits. Threadgroups
// cannot wait for each other, so each writes its own row of `normed`; later dispatches read the
// first.

[[kernel]] void moe_router_gemv(
    const device uchar* x [[buffer(0)]], const device uchar* norm_weight [[buffer(1)]],
    const device uchar* weight [[buffer(2)]], const device uchar* scales [[buffer(3)]],
    const device uchar* offsets [[buffer(4)]], const device uchar* global_scale [[buffer(5)]],
    const device uchar* bias [[buffer(6)]], device uchar* normed [[buffer(7)]],
    device float* logits [[buffer(8)]], const constant RouterParameters& p [[buffer(9)]],
    uint threadgroup_index [[threadgroup_position_in_grid]],
    uint simdgroup_count [[simdgroups_per_threadgroup]],
    uint simd_index [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  write_rms_norm<Config::kX, Config::kNormWeight>(x, 0, norm_weight, normed, threadgroup_index,
                                                  Config::Router::kColumnCount, p.eps,
                                                  simdgroup_count, simd_index, lane);
  threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);
  const int first_row = int(threadgroup_index * simdgroup_count + simd_index) * kRowsPerSimdgroup;
  if (first_row >= p.router.row_count) return;
  const float logit = compute_gemv<Config::Router, Config::kX>(
      {weight, scales, offsets, global_scale, bias}, p.router, 0, first_row, normed,
      threadgroup_index, lane);
  if (int(lane) < min(int(kRowsPerSimdgroup), p.router.row_count - first_row))
    logits[first_row + int(lane)] = logit;
}
