// out = rms_norm(x, weight). One threadgroup per row.

[[kernel]] void moe_rms_norm(const device uchar* x [[buffer(0)]],
                             const device uchar* weight [[buffer(1)]],
                             device uchar* out [[buffer(2)]],
                             const constant NormParameters& p [[buffer(3)]],
                             uint threadgroup_index [[threadgroup_position_in_grid]],
                             uint threadgroup_count [[threadgroups_per_grid]],
                             uint simdgroup_count [[simdgroups_per_threadgroup]],
                             uint simd_index [[simdgroup_index_in_threadgroup]],
                             uint lane [[thread_index_in_simdgroup]]) {
  for (long row = threadgroup_index; row < p.row_count; row += threadgroup_count) {
    write_rms_norm<Config::kX, Config::kNormWeight>(x, row, weight, out, row, p.width, p.eps,
                                                    simdgroup_count, simd_index, lane);
  }
}
