// A simdgroup's GEMV of four weight rows with one or more input rows. Lanes split the columns, so
// that loads are coalesced. Every FMA is explicit, so a result does not depend on the other inputs.
//
// F provides Decoder, kBias, kColumnCount, kHasPartialTile, and the layouts Weight, Scales and
// Offsets. In a layout, rows are kRowStride bytes apart, and kBytes bytes cover kColumns columns.

struct WeightMatrix {
  const device uchar* weight;
  const device uchar* scales;
  const device uchar* offsets;
  const device uchar* global_scale;
  const device uchar* bias;
};

template <typename Layout>
inline const device uchar* advance(const device uchar* data, int rows, uint columns) {
  return data + rows * Layout::kRowStride + columns / Layout::kColumns * Layout::kBytes;
}

template <typename F>
inline Chunk advance_chunk(Chunk chunk, int rows, uint columns) {
  return {advance<typename F::Weight>(chunk.weight, rows, columns),
          advance<typename F::Scales>(chunk.scales, rows, columns),
          advance<typename F::Offsets>(chunk.offsets, rows, columns)};
}

// Adds the decoded chunks of four rows times the inputs at `x` to `sums`.
template <typename Decoder, int X>
inline float4 accumulate_chunk(const thread typename Decoder::Code* codes,
                               const thread GroupScale* groups, const device uchar* x,
                               float4 sums) {
  float inputs[Decoder::kChunkSize];
  load_floats<X, Decoder::kChunkSize>(x, inputs);
  float input_sum = 0.0f;
  float4 dots = 0.0f;
#pragma unroll
  for (int i = 0; i < Decoder::kChunkSize; ++i) {
    input_sum = i == 0 ? inputs[0] : input_sum + inputs[i];
    const float input = inputs[i] * get_input_scale(Decoder(), i);
#pragma unroll
    for (int r = 0; r < kRowsPerSimdgroup; ++r)
      dots[r] = fma(float(codes[r * Decoder::kChunkSize + i]), input, dots[r]);
  }
#pragma unroll
  for (int r = 0; r < kRowsPerSimdgroup; ++r) {
    sums[r] = fma(dots[r], groups[r].scale, sums[r]);
    if (Decoder::kHasOffsets) sums[r] = fma(input_sum, groups[r].offset, sums[r]);
  }
  return sums;
}

// Multiplies columns [first, end) of the rows from `first_row` by `count` <= M inputs, and adds the
// bias. Input t is row t of x or, with Gathers, row x_rows[t]. Each weight is decoded once. Lane
// 4t + r returns row r times input t; with M = 1, for every t. Rows are clamped to the last one.
template <typename F, int X, int M, bool Gathers>
inline float compute_gemv_tile(WeightMatrix matrix, const constant MatrixShape& shape, int slot,
                               int first_row, const device uchar* x, const device int* x_rows,
                               int count, uint lane, int first = 0, int end = F::kColumnCount) {
  typedef typename F::Decoder Decoder;
  const int last = F::kHasPartialTile ? shape.row_count - 1 - first_row : kRowsPerSimdgroup - 1;
  constexpr uint kStep = kSimdWidth * Decoder::kChunkSize;
  uint column = uint(first) + lane * Decoder::kChunkSize;
  // With pointers that advance, the rows of the tile are at constant offsets from three registers.
  Chunk chunk = {matrix.weight + slot * shape.weight, matrix.scales + slot * shape.scales,
                 matrix.offsets + slot * shape.offsets};
  chunk = advance_chunk<F>(chunk, first_row, column);
  x += column * get_float_size(X);
  float4 sums[M];
#pragma unroll
  for (int t = 0; t < M; ++t) sums[t] = 0.0f;
#pragma nounroll
  for (; column < uint(end); column += kStep) {
    typename Decoder::Code codes[kRowsPerSimdgroup * Decoder::kChunkSize];
    GroupScale groups[kRowsPerSimdgroup];
#pragma unroll
    for (int r = 0; r < kRowsPerSimdgroup; ++r) {
      groups[r] = decode_chunk(Decoder(), advance_chunk<F>(chunk, min(r, last), 0),
                               codes + r * Decoder::kChunkSize);
    }
#pragma unroll
    for (int t = 0; t < M; ++t) {
      if (t == 0 || t < count) {
        // Loaded in each iteration, since registers for all M indices would spill.
        const uint offset = uint(Gathers ? x_rows[t] : t) * F::kColumnCount * get_float_size(X);
        sums[t] = accumulate_chunk<Decoder, X>(codes, groups, x + offset, sums[t]);
      }
    }
    chunk = advance_chunk<F>(chunk, 0, kStep);
    x += kStep * get_float_size(X);
  }

  float sum = 0.0f;
#pragma unroll
  for (int t = 0; t < M; ++t) {
    if (t >= count) continue;
    const float4 totals = simd_sum(sums[t]);
#pragma unroll
    for (int r = 0; r < kRowsPerSimdgroup; ++r) {
      if (lane % (M * kRowsPerSimdgroup) == uint(t * kRowsPerSimdgroup + r)) sum = totals[r];
    }
  }
  const int row = first_row + min(int(lane % kRowsPerSimdgroup), last);
  const float bias =
      F::kBias == kNone ? 0.0f : load_float<F::kBias>(matrix.bias + slot * shape.bias, row);
  return fma(sum, get_output_scale(Decoder(), matrix.global_scale + slot * shape.global_scale),
             bias);
}

// The same for the one input x[x_row].
template <typename F, int X>
inline float compute_gemv(WeightMatrix matrix, const constant MatrixShape& shape, int slot,
                          int first_row, const device uchar* x, long x_row, uint lane,
                          int first = 0, int end = F::kColumnCount) {
  x += x_row * F::kColumnCount * get_float_size(X);
  return compute_gemv_tile<F, X, 1, false>(matrix, shape, slot, first_row, x, nullptr, 1, lane,
                                           first, end);
}
