// The two memory layouts of the grouped GEMMs' activations. A position is an index into a stored
// row, and a column is an index into the logical row.
#pragma once

#include "common/row_vector.cuh"
#include "gemm/warp_tile.cuh"

template <class T, int Width>
struct PlainRows {
  static constexpr int kPositions = Width, kLaneRowRange = 4;

  T* data;

  static constexpr int get_column(int position) { return position; }

  template <bool EvictLast, int Count>
  void store(uint32 row, int position, const float (&values)[Count]) const {
    store_vector<Width, EvictLast>(data, row, position, values);
  }
};

// The input of the GEMM with weights `Experts`: split-bf16 terms or fp16, zero-padded to whole K
// blocks, and permuted into the order in which lanes decode weights. Permuting the activations
// avoids repacking the weights.
template <class Experts, int SplitTerms>
struct PackedRows {
  static constexpr int kWidth = Mlp<Experts>::kColumns;
  static constexpr int kPositions = Mlp<Experts>::kBlocks * kBlockK;
  static constexpr int kPairStride = Mlp<Experts>::kPairStride, kLaneRowRange = 2 * kChunkSize;

  uint32* data;

  // Of every 8 positions, lane t of a quad multiplies 2t and 2t + 1.
  static constexpr int get_column(uint32 position) {
    return position / kBlockK * kBlockK + position % 8 / 2 * kChunkSize +
           get_low_code_index<kPairStride>(position % kBlockK / 8) + position % 2 * kPairStride;
  }

  PackedRows offset_by(uint32 position) const { return {data + position / 2}; }

  uint32* get_pointer(uint32 row, int term) const {
    return get_row_pointer<SplitTerms * kPositions / 2>(data, row) + term * (kPositions / 2);
  }

  template <bool EvictLast, int Count>
  void store(uint32 row, int position, const float (&values)[Count]) const {
    if (position >= kPositions) return;
    const auto get_padded = [&](int i) {
      return kWidth == kPositions || get_column(position) + get_column(i) < kWidth ? values[i] : 0;
    };
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      const auto split = split_bf16<SplitTerms>(get_padded(i), get_padded(i + 1));
#pragma unroll
      for (int term = 0; term < SplitTerms; ++term) {
        store_global<4, EvictLast>(offset_by(position).get_pointer(row, term) + i / 2,
                                   split.term + term);
      }
    }
  }
};
