// Expands a block's output into the streams, for hyper_expand and hyper_mix. Every FMA is explicit,
// so the two kernels are bitwise identical.

struct Expansion {
  const device uchar* add;
  const device uchar* streams;
  const device uchar* post;
  const device uchar* comb;
  device uchar* new_streams;
};

// Writes `count` columns of the new stream `target`, from those of the block's output.
inline void expand_float4(Expansion e, const constant StreamsShape& shape, long token, int target,
                          int column, int count, float4 block) {
  if (Config::kAdd != kNone)
    block += load_float4<Config::kAdd>(e.add, token * shape.width + column, count);
  const long first = token * shape.stream_count;
  float4 sums = block * load_float<Config::kPost>(e.post, first + target);
  for (long source = first; source < first + shape.stream_count; ++source) {
    const float coefficient =
        load_float<Config::kComb>(e.comb, source * shape.stream_count + target);
    const float4 values =
        load_float4<Config::kStreams>(e.streams, source * shape.width + column, count);
    sums = fma4(coefficient, values, sums);
  }
  store_float4<Config::kStreams>(e.new_streams, (first + target) * shape.width + column, count,
                                 sums);
}
