// Tensor-core GEMV: a warp multiplies 16 weight rows by one vector, one K slice at a time.
//
// One vector would leave 7 of the 8 MMA columns idle. Instead, a K slice has 8 groups, and column c
// holds only group c of the vector. Each group thus has its own accumulator element, and scales are
// applied after the MMA, in fp32.
#pragma once

#include "gemm/block_scaled_half.cuh"
#include "gemm/weight_matrix.cuh"
#include "ptx/sync.cuh"

template <class X>
constexpr int kValueBytes = is_same_v<X, BlockScaledHalf> ? 2 : sizeof(X);

// A row's scales, or its offsets, at `column` and `column + Step`, where `column` is a multiple of
// `2 * Step`. Unpacking a word would stall on its load, so that is deferred to `get`.
template <class T, class Layout, int Step, int kGroupSize = Layout::Decoder::kGroupSize>
struct AdjacentScales {
  static constexpr bool kShareGroup = Step < kGroupSize;
  static constexpr bool kShareWord =
      is_present_v<T> && !kShareGroup && sizeof(T) <= 2 && Layout::kColumns / kGroupSize % 2 == 0;

  RawScalar<conditional_t<kShareWord, conditional_t<sizeof(T) == 2, uint32, uint16>, T>> first = {};
  RawScalar<T> second = {};

  void load(const char* row, uint32 column) {
    *this = {};
    if (column < Layout::kColumns) {
      first.template load<CacheHint::prefetch_line>(row, column / (kGroupSize << kShareWord));
    }
    if (!kShareGroup && !kShareWord && column + Step < Layout::kColumns) {
      second.load(row, column / kGroupSize + 1);
    }
  }

  RawScalar<T> get(int i) const {
    if (i == 1 && !kShareGroup && !kShareWord) return second;
    return {first.bits >> kShareWord * i * 8 * sizeof(T)};
  }
};

// `Layout::kSliceGroupSize` divides the format's group size. A smaller one needs fewer registers.
// With `Rows` below 16, the other rows repeat those. That spreads a small matrix over more SMs.
template <class Layout, int Rows = kMmaRows>
struct GemvSlice {
  using Matrix = WeightMatrix<Layout>;
  using Decoder = typename Layout::Decoder;
  static constexpr int kGroupSize = Layout::kSliceGroupSize, kColumns = kMmaColumns * kGroupSize;
  static constexpr int kSlicesPerRow = ceil_div(Layout::kColumns, kColumns);
  static constexpr int kBlocks = kColumns / kBlockK, kGroupsPerBlock = kBlockK / kGroupSize;

  // All are unconverted, so that the loads of one slice do not stall on those of the previous one.
  typename Matrix::Chunk chunks[2][kBlocks];
  AdjacentScales<typename Decoder::Scale, Layout, kGroupSize> scales[2];
  AdjacentScales<typename Decoder::Offset, Layout, kGroupSize, Decoder::kOffsetGroupSize>
      offsets[2];
  RawScalar<typename Layout::GlobalScale> global_scale;
  RawScalar<typename Layout::Bias> bias[2];

  static int get_first_column(int slice) {
    __builtin_assume(slice >= 0 && slice < kSlicesPerRow);
    return slice * kColumns;
  }

  void load(const Matrix& matrix, int slot, int first_row, int slice) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (8 * r >= Rows) {
        for (int block = 0; block < kBlocks; ++block) chunks[r][block] = chunks[0][block];
        scales[r] = scales[0], offsets[r] = offsets[0], bias[r] = bias[0];
        break;
      }
      const int row = matrix.clamp_row(
          first_row + (Rows < 8 ? get_quad_index() % Rows : get_quad_index()) + 8 * r);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        chunks[r][block] =
            matrix.load_chunk(slot, row, (slice * kBlocks + block) * 4 + get_quad_lane());
      }
      const int column = get_first_column(slice) + 2 * get_quad_lane() * kGroupSize;
      scales[r].load(matrix.scales + get_byte_offset(Layout::kScaleStrides, slot, row), column);
      offsets[r].load(matrix.offsets + get_byte_offset(Layout::kOffsetStrides, slot, row), column);
      bias[r] = {};
      if (slice == 0 && get_quad_lane() == 0) {
        bias[r].load(matrix.bias + get_byte_offset(Layout::kBiasStrides, slot, row), 0);
      }
    }
    global_scale.load(matrix.global_scale + get_byte_offset(Layout::kGlobalScaleStrides, slot, 0),
                      0);
  }

  // Quad g loads MMA column g. Each lane takes its chunk of the K block that contains group g, with
  // zeros outside that group.
  template <CacheHint Hint = CacheHint::none, class X>
  static auto load_input(const X* rows, int64 row, int slice) {
    const int block = get_quad_index() / kGroupsPerBlock;
    const int column_in_block = get_quad_lane() * kChunkSize;
    const auto is_in_group = [=](int byte) {
      const int column_in_chunk = kGroupSize < kChunkSize ? byte / kValueBytes<X> : 0;
      return (column_in_block + column_in_chunk) / kGroupSize == get_quad_index() % kGroupsPerBlock;
    };
    const int column = get_first_column(slice) + block * kBlockK + column_in_block;
    const X* values = rows + row * Layout::kColumns;
    if constexpr (is_same_v<X, BlockScaledHalf>) {
      BlockScaledHalf::Chunk chunk;
      chunk.load<Layout::kColumns>(values, column, is_in_group);
      return chunk;
    } else {
      return load_from_row<kChunkSize * sizeof(X), Layout::kColumns * sizeof(X), Hint>(
          values, column * sizeof(X), is_in_group);
    }
  }

  float get_global_scale() const {
    if constexpr (Matrix::kHasGlobalScale) {
      return Decoder::decode_global_scale(global_scale.value_or(1));
    }
    return 1;
  }

  // Every quantized code is exact in fp16, so fp16 inputs need no split.
  template <class X>
  static constexpr bool kUsesFp16 = is_same_v<X, float16> && Decoder::kHasScales;

  template <class X, int SplitTerms>
  void accumulate(BlockScaledHalf::Chunk input, float alpha, float (&row_sums)[2]) const {
    const float input_scale = input.rescale_across_warp();
    accumulate<float16, SplitTerms>(input.values, alpha, row_sums, input_scale);
  }

  // Adds this lane's part of `alpha * (W @ (input * input_scale) + bias)` for its two rows.
  template <class X, int SplitTerms, int Count>
  void accumulate(const WordArray<Count>& input, float alpha, float (&row_sums)[2],
                  float input_scale = 1) const {
    // Subtracting the magic bias after the sum cancels too many bits for fp32 outputs.
    constexpr bool kSubtractsBiasFirst = SplitTerms == 3 && Decoder::kMagicBias != 0;
    constexpr float kMagicBias = kSubtractsBiasFirst || kUsesFp16<X> ? 0 : Decoder::kMagicBias;
    using Codes = conditional_t<kUsesFp16<X>, half2, SplitBf16<Decoder::kSplitTerms>>;

    constexpr int kMmaSteps = kBlockK / kMmaK, kInputTerms = kUsesFp16<X> ? 1 : SplitTerms;
    SplitBf16<kInputTerms> x[kMmaSteps][2];
    Accumulator input_sums = {};
#pragma unroll
    for (int j = 0; j < 2 * kMmaSteps; ++j) {
      const int low = get_low_code_index<Decoder::kPairStride>(j);
      const int high = low + Decoder::kPairStride;
      if constexpr (kUsesFp16<X>) {
        x[j / 2][j % 2] = {input.pack_elements(low, high)};
      } else {
        x[j / 2][j % 2] = input.template split_elements<X, kInputTerms>(low, high);
      }
    }
    if constexpr (Decoder::kHasOffsets) {
      const Codes one = {kUsesFp16<X> ? to_half2(1, 1).term[0] : broadcast_bf16(1)};
      const Codes ones[2][2] = {{one, one}, {one, one}};
#pragma unroll
      for (const auto& fragment : x) mma(input_sums, ones, fragment);
    }

    Accumulator group_sums;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      // ptxas runs out of registers if it interleaves all four K blocks. With small groups that
      // have offsets, it needs the fewest if the first block is separated from the rest.
      constexpr bool kHasSmallGroups = Decoder::kGroupSize == 32 && Decoder::kHasOffsets;
      if ((kHasSmallGroups ? block % 2 : block == 2) && Decoder::kBits == 4) scheduling_barrier();
      Accumulator block_sums = {};
#pragma unroll
      for (int j = 0; j < kMmaSteps; ++j) {
        Codes w[2][2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          Codes& codes = w[i / 2][i % 2];
          if constexpr (kUsesFp16<X>) {
            codes = Decoder::decode_fp16(chunks[i / 2][block], 2 * j + i % 2);
          } else {
            codes = Decoder::decode_bf16(chunks[i / 2][block], 2 * j + i % 2);
          }
          if constexpr (kSubtractsBiasFirst) {
            codes.term[0] = bfloat162_add(codes.term[0], -Decoder::kMagicBias);
          }
        }
        mma(block_sums, w, x[j]);
      }
      // An MMA column is valid only in the K block that contains its group.
      if (block > 0 && block != 2 * get_quad_lane() / kGroupsPerBlock) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) group_sums[i / 2][i % 2] = block_sums[i / 2][i % 2];
    }

#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float sum = 0;
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        float dot = group_sums[r][c];
        if constexpr (kUsesFp16<X>) dot *= float(1 / Decoder::kFp16Unit);
        if constexpr (Decoder::kHasOffsets) {
          dot -= kMagicBias * input_sums[0][c];
          sum += Decoder::decode_offset(scales[r].get(c), offsets[r].get(c)) * input_sums[0][c];
        }
        sum += Decoder::decode_scale(scales[r].get(c), offsets[r].get(c)) * dot;
      }
      const float output_scale = get_global_scale();
      row_sums[r] += alpha * (sum * input_scale * output_scale + bias[r].value_or(kNoBias));
    }
  }
};

// Adds this warp's part of `alpha * (W @ x[token] + bias)` for 16 rows. The K slices are
// distributed round-robin over `Warps` warps (split-K).
template <int Warps, int SplitTerms, class Layout, class X>
inline void accumulate_gemv(const WeightMatrix<Layout>& matrix, int slot, int first_row, const X* x,
                            int64 token, float alpha, float (&row_sums)[2]) {
  using Slice = GemvSlice<Layout>;
  constexpr int kUnroll = kValueBytes<X> == 2 && Layout::Decoder::kBits <= 4 ? 4 : 1;
#pragma unroll kUnroll
  for (int first = 0; first < Slice::kSlicesPerRow; first += Warps) {
    const int slice = first + get_warp_index() % Warps;
    if (slice >= Slice::kSlicesPerRow) break;
    Slice weights;
    weights.load(matrix, slot, first_row, slice);
    const auto input = weights.load_input(x, token, slice);
    scheduling_barrier();
    weights.template accumulate<X, SplitTerms>(input, alpha, row_sums);
  }
}

// The split-K reduction of 16 rows in shared memory. It adds in warp order, so it is deterministic.
template <int Warps>
struct GemvReduction {
  float partials[Warps][kMmaRows];

  void store_and_sync(const float (&row_sums)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = warp_reduce_sum<4>(row_sums[r]);
      if (get_quad_lane() == 0) partials[get_warp_index()][get_quad_index() + 8 * r] = sum;
    }
    __syncthreads();
  }

  float sum_row(int row, int first_warp, int warp_count) const {
    float sum = 0;
#pragma unroll
    for (int w = 0; w < warp_count; ++w) sum += partials[first_warp + w][row];
    return sum;
  }
};
