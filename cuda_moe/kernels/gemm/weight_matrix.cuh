// The weights of one projection, for all experts. The host describes them with a `Layout`:
//   Decoder                  the format
//   GlobalScale, Bias        dtypes, or None
//   kRows, kColumns          N and K
//   kSliceGroupSize          see `GemvSlice`
//   k{Weight,Scale,Offset,GlobalScale,Bias}Strides
#pragma once

#include "formats/all.cuh"

// The columns of one K block: each lane of a quad decodes one chunk of the quad's row.
constexpr int kBlockK = 4 * kChunkSize;

struct Strides {
  int64 expert, row;  // In bytes.
};

inline int64 get_byte_offset(Strides strides, int slot, int row) {
  return slot * strides.expert + row * strides.row;
}

constexpr float kNoBias = -0.0f;  // The only zero whose addition the compiler may eliminate.

template <class Layout>
struct WeightMatrix {
  using Decoder = typename Layout::Decoder;
  using Scale = typename Decoder::Scale;
  using Offset = typename Decoder::Offset;
  using Chunk = WordArray<Decoder::kBits>;
  static constexpr bool kHasGlobalScale = is_present_v<typename Layout::GlobalScale>;
  static constexpr int kChunkBytes = kChunkSize * Decoder::kBits / 8;
  static constexpr int kRowBytes = int64(Layout::kColumns) * Decoder::kBits / 8;
  static constexpr int kGroupsPerRow = Layout::kColumns / Decoder::kGroupSize;
  static constexpr int kOffsetsPerRow = Layout::kColumns / Decoder::kOffsetGroupSize;

  const char *weight, *scales, *offsets, *global_scale, *bias;

  template <class T>
  static const T* get_row(const char* base, Strides strides, int slot, int row) {
    return reinterpret_cast<const T*>(base + get_byte_offset(strides, slot, row));
  }

  // Out-of-bounds rows of a tile repeat the last row. Their results are not stored.
  static int clamp_row(int row) { return Layout::kRows % 16 ? min(row, Layout::kRows - 1) : row; }

  Chunk load_chunk(int slot, int row, int index) const {
    // A row that straddles cache lines leaves part of each line to a later K slice.
    constexpr CacheHint kHint = kRowBytes % 64 ? CacheHint::prefetch_line : CacheHint::streaming;
    return load_from_row<kChunkBytes, kRowBytes, kHint>(
        get_row<char>(weight, Layout::kWeightStrides, slot, row), index * kChunkBytes,
        [](int) { return true; });
  }

  // Collective over a block of `Threads` threads.
  template <int Rows, int Threads>
  void prefetch_rows(int slot, int first_row) const {
    constexpr int kLineBytes = 128;
    const auto prefetch = [&](const char* base, Strides strides, int row_bytes) {
      for (int i = threadIdx.x; i < Rows * ceil_div(row_bytes, kLineBytes); i += Threads) {
        const int row = min(first_row + i % Rows, Layout::kRows - 1);
        prefetch_l2(get_row<char>(base, strides, slot, row) + i / Rows * kLineBytes);
      }
    };
    prefetch(weight, Layout::kWeightStrides, kRowBytes);
    if (Decoder::kHasScales) prefetch(scales, Layout::kScaleStrides, kGroupsPerRow * sizeof(Scale));
    if (is_present_v<Offset>) {
      prefetch(offsets, Layout::kOffsetStrides, kOffsetsPerRow * sizeof(Offset));
    }
  }

  float load_global_scale(int slot) const {
    if constexpr (kHasGlobalScale) {
      return Decoder::decode_global_scale(
          *get_row<float>(global_scale, Layout::kGlobalScaleStrides, slot, 0));
    }
    return 1;
  }

  float load_bias(int slot, int row) const {
    using Bias = typename Layout::Bias;
    if constexpr (is_present_v<Bias>) {
      return to_float(*get_row<Bias>(bias, Layout::kBiasStrides, slot, row));
    }
    return kNoBias;
  }
};
