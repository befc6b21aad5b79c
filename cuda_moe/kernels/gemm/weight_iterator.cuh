// Loading chunks together with their scales, for kernels that dequantize before they multiply.
#pragma once

#include "gemm/weight_matrix.cuh"

// A lane's position in a matrix. Its other rows and later K blocks are mostly at compile-time
// offsets, which need no address arithmetic. It holds offsets instead of pointers, so that arrays
// with equal strides share registers.
template <class Layout>
struct WeightIterator {
  using Matrix = WeightMatrix<Layout>;
  using Decoder = typename Layout::Decoder;
  static constexpr bool kOffsetsMatchScales =
      is_same_v<typename Decoder::Scale, typename Decoder::Offset> &&
      Decoder::kGroupSize == Decoder::kOffsetGroupSize &&
      Layout::kScaleStrides.expert == Layout::kOffsetStrides.expert &&
      Layout::kScaleStrides.row == Layout::kOffsetStrides.row;

  const Matrix* matrix;
  int64 weight_byte, scale_byte, offset_byte;
  int column;

  WeightIterator(const Matrix& matrix, int slot, int row, uint32 column)
      : matrix(&matrix),
        weight_byte(get_byte_offset(Layout::kWeightStrides, slot, row)),
        scale_byte(get_byte_offset(Layout::kScaleStrides, slot, row)),
        offset_byte(get_byte_offset(Layout::kOffsetStrides, slot, row)),
        column(0) {
    advance(column);
  }

  // Except in the constructor, `columns` must be a multiple of both group sizes.
  void advance(uint32 columns) {
    weight_byte += columns / kChunkSize * Matrix::kChunkBytes;
    scale_byte += columns / Decoder::kGroupSize * sizeof(typename Decoder::Scale);
    offset_byte += columns / Decoder::kOffsetGroupSize * sizeof(typename Decoder::Offset);
    column += columns;
    if (kOffsetsMatchScales) offset_byte = scale_byte;
  }

  const char* get_codes(int row_offset) const {
    return matrix->weight + weight_byte + row_offset * Layout::kWeightStrides.row;
  }
  const char* get_scales(int row_offset) const {
    return matrix->scales + scale_byte + row_offset * Layout::kScaleStrides.row;
  }
  const char* get_offsets(int row_offset) const {
    return matrix->offsets + offset_byte + row_offset * Layout::kOffsetStrides.row;
  }
};

// A chunk of codes with its raw scales and offset.
template <class Layout>
struct ScaledChunk {
  using Decoder = typename Layout::Decoder;
  using Scale = typename Decoder::Scale;
  static constexpr int kScaleCount =
      Decoder::kHasScales ? ceil_div(kChunkSize, Decoder::kGroupSize) : 1;

  WordArray<Decoder::kBits> codes;
  RawScalar<Scale> scales[kScaleCount];
  RawScalar<typename Decoder::Offset> offset;

  const RawScalar<Scale>& get_scale(int j) const {
    return scales[j * kScaleCount / (kChunkSize / 2)];
  }

  // The two weights of register `j` in fp32, times `multiplier`, a power of two.
  template <int PairStride = 1>
  float2 dequantize_fp32(int j, float multiplier = 1) const {
    float2 sum = {};
#pragma unroll
    for (int i = 0; i < Decoder::kSplitTerms; ++i) {
      bfloat162 term = decode_at_stride<Decoder, PairStride>(
          j, [&](int native) { return Decoder::decode_bf16(codes, native).term[i]; });
      if (Decoder::kMagicBias != 0) term = bfloat162_add(term, -Decoder::kMagicBias);
      sum = i ? float2{sum.x + low_to_float(term), sum.y + high_to_float(term)}
              : float2{low_to_float(term), high_to_float(term)};
    }
    const float scale = Decoder::decode_scale(get_scale(j), offset) * multiplier;
    const float addend = Decoder::decode_offset(get_scale(j), offset) * multiplier;
    return {fmaf(sum.x, scale, addend), fmaf(sum.y, scale, addend)};
  }
};

// An in-flight load of the chunk `row_offset` rows from the iterator, for a caller that loads
// `Columns` columns of a row at a time. Out-of-bounds columns are zero.
template <int Columns, class Layout>
struct PendingChunk {
  using Decoder = typename Layout::Decoder;
  static constexpr int kBits = Decoder::kBits, kChunkBytes = WeightMatrix<Layout>::kChunkBytes;
  static constexpr int kRowBytes = WeightMatrix<Layout>::kRowBytes;
  static constexpr bool kReadsWholeLines = Columns * kBits / 8 % 128 == 0 && kRowBytes % 128 == 0;
  // Two aligned 16-byte loads that cover a 20-byte chunk are cheaper than five 4-byte loads.
  static constexpr bool kOverfetches =
      kChunkBytes == 20 && Columns == kBlockK && Layout::kColumns % kBlockK == 0;
  static constexpr int kLoadBytes = kOverfetches ? 32 : kChunkBytes;

  WordArray<kLoadBytes / 4> words;
  ScaledChunk<Layout> chunk = {};

  static int get_leading_words() { return kOverfetches ? threadIdx.x * kBits % 4 : 0; }

  PendingChunk(const WeightIterator<Layout>& iterator, int row_offset) {
    const auto is_in_bounds = [&](int column) {
      return Layout::kColumns % Columns == 0 || iterator.column + column < Layout::kColumns;
    };
    constexpr CacheHint kHint = kReadsWholeLines ? CacheHint::streaming : CacheHint::prefetch_line;
    words = load_predicated<kLoadBytes, kRowBytes, kHint>(
        iterator.get_codes(row_offset) - 4 * get_leading_words(),
        [&](int byte) { return is_in_bounds(kRowBytes % kChunkBytes ? byte * 8 / kBits : 0); });
#pragma unroll
    for (int i = 0; i < chunk.kScaleCount; ++i) {
      if (is_in_bounds(i * Decoder::kGroupSize)) {
        chunk.scales[i].load(iterator.get_scales(row_offset), i);
      }
    }
    if (is_in_bounds(0)) chunk.offset.load(iterator.get_offsets(row_offset), 0);
  }

  // Drops the leading words, which stalls until the loads complete.
  ScaledChunk<Layout> wait() const {
    auto shifted = words;
#pragma unroll
    for (int shift = 2; shift > 0; --shift) {
#pragma unroll
      for (int i = 0; i + shift < kLoadBytes / 4; ++i) {
        shifted.word[i] = get_leading_words() & shift ? shifted.word[i + shift] : shifted.word[i];
      }
    }
    ScaledChunk<Layout> result = chunk;
#pragma unroll
    for (int i = 0; i < kBits; ++i) result.codes.word[i] = shifted.word[i];
    return result;
  }
};
