// The body of the grouped GEMMs' main loop: dequantizes one K block of a warp tile, and multiplies
// it by an M tile.
#pragma once

#include "gemm/mma_policy.cuh"
#include "gemm/row_dequantizer.cuh"
#include "gemm/warp_tile.cuh"

// `Block` is `WarpTile::Block`.
template <class Config, class Block>
struct WarpAccumulator {
  using Experts = typename Config::Experts;
  static constexpr int kFragments = Config::kTileM / kMmaColumns;

  Accumulator fragments[2][kFragments] = {};  // [MMA tile][8 rows of the M tile]
  RowDequantizer<typename Experts::Gate, Config> first[2];
  RowDequantizer<typename Experts::Up, Config> second[2];

  void scale_row(int mma_tile, int r, float factor) {
#pragma unroll
    for (Accumulator& acc : fragments[mma_tile]) acc[r][0] *= factor, acc[r][1] *= factor;
  }

  // Lowers the multiplier of each row whose scales would overflow, and its accumulators with it.
  void rescale_on_overflow(const Block& weights) {
    const uint32 may_overflow =
        first[0].may_overflow(weights.first[0]) | first[1].may_overflow(weights.first[1]) |
        second[0].may_overflow(weights.second[0]) | second[1].may_overflow(weights.second[1]);
    if (!__any_sync(~0u, may_overflow)) return;
    const auto rescale = [&](auto& dequantizer, const auto& chunk, int mma_tile, int r) {
      const float multiplier = dequantizer.get_safe_multiplier(chunk);
      scale_row(mma_tile, r, multiplier * invert_power_of_two(dequantizer.multiplier));
      dequantizer.multiplier = multiplier;
    };
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rescale(first[r], weights.first[r], 0, r);
      rescale(second[r], weights.second[r], 1, r);
    }
  }

  // A wgmma left in flight across K blocks would keep a whole block's weight registers live.
  template <int Fragments, class Stage>
  __forceinline__ void multiply_block(const Block& weights, const Stage& inputs) {
    using Policy =
        conditional_t<(Fragments > Config::kMaxMmaSyncFragments), WgmmaPolicy, MmaSyncPolicy>;
#pragma unroll
    for (int step = 0; step < kBlockK / kMmaK; ++step) {
      const auto dequantize = [&](const auto& rows, const auto& chunks, int r, int i) {
        return rows[r].template dequantize<Mlp<Experts>::kPairStride>(chunks[r], 2 * step + i);
      };
      const auto a = [&](int r, int i) { return dequantize(first, weights.first, r, i); };
      const auto b = [&](int r, int i) { return dequantize(second, weights.second, r, i); };
      const decltype(a(0, 0)) first_tile[2][2] = {{a(0, 0), a(0, 1)}, {a(1, 0), a(1, 1)}};
      const decltype(b(0, 0)) second_tile[2][2] = {{b(0, 0), b(0, 1)}, {b(1, 0), b(1, 1)}};
      Policy::template issue<Fragments>(fragments[0], fragments[1], first_tile, second_tile, inputs,
                                        step);
    }
    Policy::template wait<Fragments>(fragments[0], fragments[1]);
  }

  // `multiply_block` is instantiated for each multiple of `Config::kFragmentStep` fragments. This
  // binary search selects the narrowest that covers `row_count` rows.
  template <int Low, int High, class Stage>
  __forceinline__ void dispatch_width(const Block& weights, const Stage& inputs, int row_count) {
    constexpr int kMiddle = (Low + High) / 2;
    if constexpr (Low == High) {
      multiply_block<Low * Config::kFragmentStep>(weights, inputs);
    } else if (row_count <= kMiddle * Config::kFragmentStep * kMmaColumns) {
      dispatch_width<Low, kMiddle>(weights, inputs, row_count);
    } else {
      dispatch_width<kMiddle + 1, High>(weights, inputs, row_count);
    }
  }

  // wgmma requires that the compiler knows `row_count` to be warp-uniform.
  template <class Stage>
  __forceinline__ void accumulate_block(const Block& weights, const Stage& inputs, int row_count) {
    rescale_on_overflow(weights);
    dispatch_width<1, kFragments / Config::kFragmentStep>(weights, inputs, row_count);
  }

  void remove_multipliers() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      scale_row(0, r, first[r].get_output_scale());
      scale_row(1, r, second[r].get_output_scale());
    }
  }
};
