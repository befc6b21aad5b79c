// The tile GEMM. Each (row, token) has one vector accumulator, updated in column order and reduced
// once, so the two loop orders below are bitwise identical.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/packing.h"

namespace moe_core::cpu {
namespace {

using TileOutput = float (*)[kTileRows];

// Decodes a K slice of up to MaxColumns columns of R rows, and calls consume(packed position in the
// slice, r, weights) for each vector. Returns the slice's packed size. Row indices are clamped to
// the tile's last row.
template <class Decoder, int R, int MaxColumns, int PrefetchRows = R, class Consume>
MOE_INLINE inline ptrdiff_t decode_rows(const WeightTile& tile, int first_row, int first_column,
                                        Consume consume) {
  constexpr int kBlockK = Decoder::kBlockK, kBlockBytes = kBlockK * Decoder::kBits / 8;
  const int column_count = std::min(MaxColumns, tile.column_count - first_column);
  const int first_block = first_column / kBlockK;
  const ptrdiff_t block_count = column_count / kBlockK;

  int rows[R];
  const char* weights[R];
  static_for<R>([&](auto r) MOE_INLINE {
    rows[r] = std::min(first_row + r, tile.row_count - 1);
    weights[r] = tile.weight.data + rows[r] * tile.weight.stride + first_block * kBlockBytes;
  });

  typename Decoder::template Scales<R, MaxColumns / kBlockK> scales;
  scales.load_scales(tile, rows, first_block, block_count);

  // Rows are decoded in groups whose decoders fit in the registers. The compiler barrier keeps a
  // group from spilling the inputs that the next one also reads.
  constexpr int kGroupRows = kRegisterCount / 8;
  ptrdiff_t position = 0;
  const auto decode_block = [&](ptrdiff_t block, auto get_codes) MOE_INLINE {
    static_for<R / kGroupRows>([&](auto group) MOE_INLINE {
      constexpr int kFirst = group * kGroupRows;
      decltype(scales.get_decoder(0, 0)) decoders[kGroupRows];
      static_for<kGroupRows>(
          [&](auto r) MOE_INLINE { decoders[r] = scales.get_decoder(kFirst + r, block); });
      static_for<kBlockK / kLanes>([&](auto v) MOE_INLINE {
        static_for<kGroupRows>([&](auto r) MOE_INLINE {
          consume(position + v * kLanes, kFirst + r,
                  decoders[r].template decode_vector<v>(get_codes(kFirst + r)));
        });
      });
      asm volatile("" ::: "memory");
    });
    position += kBlockK;
  };

  // Rows are too short for the hardware prefetcher, so later rows are prefetched in address order,
  // at the rate at which the loop consumes bytes.
  constexpr int kLocality = PrefetchRows > R ? 2 : 3;  // L2 or L1.
  const ptrdiff_t distance = std::max<ptrdiff_t>(4096, PrefetchRows * tile.weight.stride);
  const char* prefetch = weights[0] + distance + first_block * kBlockBytes * (R - 1);
  constexpr int kSegmentBlocks = (Decoder::kUsesBlockSums ? kSegmentColumns : MaxColumns) / kBlockK;
  for (ptrdiff_t block = 0; block < block_count;) {
    // Adding the offsets in every segment keeps the accumulators small, and the sums accurate.
    if constexpr (Decoder::kUsesBlockSums) {
      for (int first = block; first < block + kSegmentBlocks; first += kLanes, position += kLanes) {
        const I32 is_valid =
            make_vector<int32_t>([](int i) { return i; }) < int(block_count - first);
        static_for<R>([&](auto r) MOE_INLINE {
          consume(position, r, (F32)((I32)scales.get_offsets(r, first) & is_valid));
        });
      }
    }
    const ptrdiff_t end = std::min(block_count, block + kSegmentBlocks);
#pragma GCC unroll 1
    for (; block < end; ++block, prefetch += R * kBlockBytes) {
      static_for<(R * kBlockBytes + 63) / 64>(
          [&](auto line) MOE_INLINE { __builtin_prefetch(prefetch + 64 * line, 0, kLocality); });
      decode_block(block, [&](int r) MOE_INLINE { return weights[r] + block * kBlockBytes; });
    }
  }

  if constexpr (Decoder::kHasPartialBlocks) {
    if (column_count % kBlockK == 0) return position;
    char tails[R][kBlockBytes] = {};
    for (int r = 0; r < R; ++r) {
      std::memcpy(tails[r], weights[r] + block_count * kBlockBytes,
                  column_count % kBlockK * Decoder::kBits / 8);
    }
    decode_block(block_count, [&](int r) MOE_INLINE { return tails[r]; });
  }
  return position;
}

template <int R>
MOE_INLINE inline void store_sums(const F32 (&sums)[R], float* out) {
  static_for<R / 4>([&](auto i) MOE_INLINE {
    store(out + 4 * i, reduce_sum4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]));
  });
}

// GEMV for one or two tokens: decoded weights stay in registers.
template <class Decoder, int Tokens>
void multiply_small_m(const WeightTile& tile, const float* const* packed, TileOutput out) {
  constexpr int kRows = 4, kColumns = 4096;
  for (int row = 0; row < tile.row_count; row += kRows) {
    F32 sums[Tokens][kRows] = {};
    for (int first = 0, start = 0; first < tile.column_count; first += kColumns) {
      const float* x[Tokens];
      static_for<Tokens>([&](auto t) MOE_INLINE { x[t] = packed[t] + start; });
      start += decode_rows<Decoder, kRows, kColumns>(
          tile, row, first, [&](size_t position, int r, F32 w) MOE_INLINE {
            static_for<Tokens>([&](auto t) MOE_INLINE {
              sums[t][r] = fma(w, load<F32>(x[t] + position), sums[t][r]);
            });
          });
    }
    static_for<Tokens>([&](auto t) MOE_INLINE { store_sums(sums[t], out[t] + row); });
  }
}

// GEMM for more tokens: a panel of weights is decoded once, into L1. The micro-kernel's
// accumulators, inputs and one weight vector fill the register file.
constexpr int kPanelRows = kRegisterCount / 4, kPanelTokens = 3;
constexpr int kPanelColumns = 4096 / kPanelRows;
// Long input rows exceed L2, so each K slice of them serves this many weight rows before the next.
constexpr int kBlockRows = 16;
using Panel = F32[get_packed_capacity(kPanelColumns) / kLanes][kPanelRows];

// Returns the number of vectors per row. Without __restrict, each store would force the block's
// codes to be loaded and unpacked again.
template <class Decoder>
int decode_panel(const WeightTile& tile, int row, int first_column, Panel& __restrict panel) {
  const auto store_vector = [&](size_t position, int r, F32 w) MOE_INLINE {
    store(reinterpret_cast<float*>(panel) + position * kPanelRows + r * kLanes, w);
  };
  return decode_rows<Decoder, kPanelRows, kPanelColumns, kBlockRows>(tile, row, first_column,
                                                                     store_vector) /
         kLanes;
}

template <int Tokens>
MOE_INLINE inline void multiply_panel(const Panel& panel, int vector_count,
                                      const float* const* packed, int start,
                                      F32 (*partial_sums)[kPanelRows], TileOutput out, int row,
                                      bool is_last) {
  F32 sums[Tokens][kPanelRows];
  const float* x[Tokens];
  static_for<Tokens>([&](auto t) MOE_INLINE {
    x[t] = packed[t] + start;
    static_for<kPanelRows>([&](auto r)
                               MOE_INLINE { sums[t][r] = start ? partial_sums[t][r] : F32{}; });
  });
  for (int v = 0; v < vector_count; ++v) {
    F32 values[Tokens];
    static_for<Tokens>([&](auto t) MOE_INLINE { values[t] = load<F32>(x[t] + v * kLanes); });
    static_for<kPanelRows>([&](auto r) MOE_INLINE {
      const F32 w = pin_to_register(panel[v][r]);
      static_for<Tokens>([&](auto t) MOE_INLINE { sums[t][r] = fma(w, values[t], sums[t][r]); });
    });
  }
  static_for<Tokens>([&](auto t) MOE_INLINE {
    if (is_last) return store_sums(sums[t], out[t] + row);
    static_for<kPanelRows>([&](auto r) MOE_INLINE { partial_sums[t][r] = sums[t][r]; });
  });
}

void multiply_large_m(const WeightTile& tile, int (*decode)(const WeightTile&, int, int, Panel&),
                      const float* const* packed, int token_count, TileOutput out) {
  Panel panel;
  F32 partial_sums[kBlockRows / kPanelRows][kTileTokens][kPanelRows];
  const auto multiply_slice = [&](int row, int first, int start) {
    const int vector_count = decode(tile, row, first, panel);
    const bool is_last = first + kPanelColumns >= tile.column_count;
    for (int t = 0; t < token_count;) {
      // Four remaining tokens are faster as 2 + 2 than as 3 + 1.
      const int count = token_count - t == 4 ? 2 : std::min(kPanelTokens, token_count - t);
      static_for<kPanelTokens>([&](auto i) MOE_INLINE {
        if (count != i + 1) return;
        multiply_panel<i + 1>(panel, vector_count, packed + t, start,
                              partial_sums[row % kBlockRows / kPanelRows] + t, out + t, row,
                              is_last);
      });
      t += count;
    }
    return vector_count * kLanes;
  };
  for (int block = 0; block < tile.row_count; block += kBlockRows) {
    for (int first = 0, start = 0, size = 0; first < tile.column_count;
         first += kPanelColumns, start += size) {
      for (int row = block; row < std::min(block + kBlockRows, tile.row_count); row += kPanelRows)
        size = multiply_slice(row, first, start);
    }
  }
}

// The code that depends on the tile's format.
struct TileKernels {
  void (*multiply_small_m[2])(const WeightTile&, const float* const*, TileOutput);
  int (*decode_panel)(const WeightTile&, int, int, Panel&);
  float output_scale;
};

TileKernels get_tile_kernels(const WeightTile& tile) {
  TileKernels kernels{};
  dispatch_decoder(tile, [&]<class Decoder>(std::type_identity<Decoder>) {
    kernels = {
        {multiply_small_m<Decoder, 1>}, decode_panel<Decoder>, Decoder::get_output_scale(tile)};
    // Two tokens gain a little from their own GEMV, which is a third of a decoder's code.
    if constexpr (Decoder::kBits == 4) kernels.multiply_small_m[1] = multiply_small_m<Decoder, 2>;
  });
  return kernels;
}

void multiply_tile(const WeightTile& tile, const float* const* packed, int token_count,
                   TileOutput out) {
  const TileKernels kernels = get_tile_kernels(tile);
  if (token_count <= 2 && kernels.multiply_small_m[token_count - 1]) {
    kernels.multiply_small_m[token_count - 1](tile, packed, out);
  } else {
    multiply_large_m(tile, kernels.decode_panel, packed, token_count, out);
  }
  const float output_scale = kernels.output_scale;
  if (output_scale == 1 && !tile.bias.data) return;
  for (int row = 0; row < tile.row_count; row += kLanes) {
    const F32 bias = tile.bias.data ? load_floats(tile.bias, row, tile.row_count) : F32{};
    for (int t = 0; t < token_count; ++t) {
      store(out[t] + row, fma(load<F32>(out[t] + row), splat(output_scale), bias));
    }
  }
}

}  // namespace
}  // namespace moe_core::cpu
