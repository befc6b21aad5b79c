// One warp's weight rows in the grouped GEMMs: two MMA tiles of 16 rows. They are the same rows of
// gate and of up or, without a gate, 32 rows of one matrix.
#pragma once

#include "common/activation.cuh"
#include "common/warp.cuh"
#include "gemm/weight_iterator.cuh"
#include "ptx/mma.cuh"

// `Experts` has the layouts Gate and Up, Activation and kGated. Without a gate, Gate equals Up.
template <class Experts>
struct Mlp {
  static constexpr int kRows = Experts::Up::kRows, kColumns = Experts::Up::kColumns;
  static constexpr int kBlocks = ceil_div(kColumns, kBlockK);
  static constexpr int kOutputsPerLane = Experts::kGated ? 2 : 4;
  static constexpr int kOutputsPerWarp = 8 * kOutputsPerLane;
  // Both matrices multiply the same packed input, so they must use the same pair stride.
  static constexpr int kGateStride = Experts::Gate::Decoder::kPairStride;
  static constexpr int kPairStride =
      kGateStride == Experts::Up::Decoder::kPairStride ? kGateStride : 1;

  WeightMatrix<typename Experts::Gate> gate;
  WeightMatrix<typename Experts::Up> up;

  // The matrix of the first MMA tile.
  const auto& get_first_matrix() const {
    if constexpr (Experts::kGated) {
      return gate;
    } else {
      return up;
    }
  }
};

// Any weight row can be assigned to any lane. Each lane takes the rows whose outputs are contiguous
// in memory, from `position` on, so the epilogue stores directly from registers.
//
// `Output::get_column` maps a position to its output column, which is the weight row. A lane's rows
// lie within one aligned range of `Output::kLaneRowRange` rows.
template <class Experts, class Output>
struct WarpTile {
  using Gate = typename Experts::Gate;
  using Up = typename Experts::Up;
  using Weights = Mlp<Experts>;
  static constexpr int kOutputsPerLane = Weights::kOutputsPerLane;

  int slot, position, row;
  WeightIterator<Gate> first;
  WeightIterator<Up> second;

  // Out-of-bounds rows read a valid row instead. Their results are not stored.
  WarpTile(const Weights& mlp, int slot, int index, int column)
      : slot(slot),
        position(index * Weights::kOutputsPerWarp + get_quad_index() * kOutputsPerLane),
        row(Output::get_column(position) < Weights::kRows ? Output::get_column(position) : 0),
        first(mlp.get_first_matrix(), slot, row, column),
        second(mlp.up, slot, row, column) {}

  // The offset of the lane's row `i` from `row`. Rows 0 and 1 are in the first MMA tile.
  int get_row_offset(int i) const {
    const int offset = Output::get_column(i % kOutputsPerLane);
    const bool is_in_bounds =
        Weights::kRows % Output::kLaneRowRange == 0 || row + offset < Weights::kRows;
    return is_in_bounds ? offset : 0;
  }

  // The lane's chunks of one K block.
  struct Block {
    ScaledChunk<Gate> first[2];
    ScaledChunk<Up> second[2];
  };

  struct PendingBlock {
    PendingChunk<kBlockK, Gate> first[2];
    PendingChunk<kBlockK, Up> second[2];

    Block wait() const {
      return {{first[0].wait(), first[1].wait()}, {second[0].wait(), second[1].wait()}};
    }
  };

  // Issues the loads of one K block into registers, and advances the iterators.
  PendingBlock load_next_block() {
    const PendingBlock block = {{{first, get_row_offset(0)}, {first, get_row_offset(1)}},
                                {{second, get_row_offset(2)}, {second, get_row_offset(3)}}};
    first.advance(kBlockK);
    if constexpr (is_same_v<Gate, Up>) {
      const auto* matrix = second.matrix;
      second = first, second.matrix = matrix;
    } else {
      second.advance(kBlockK);
    }
    return block;
  }

  struct Epilogue {
    float global_scales[2], biases[2][2];

    // This lane's outputs for column `c` of its accumulator fragments.
    void apply(const Accumulator& first, const Accumulator& second, int c,
               float (&outputs)[kOutputsPerLane]) const {
      using Activation = typename Experts::Activation;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float a = first[r][c] * global_scales[0] + biases[0][r];
        const float b = second[r][c] * global_scales[1] + biases[1][r];
        if constexpr (Experts::kGated) {
          outputs[r] = apply_activation<Activation>(a, b);
        } else {
          outputs[r] = apply_activation<Activation>(a);
          outputs[r + 2] = apply_activation<Activation>(b);
        }
      }
    }
  };

  Epilogue load_epilogue(const Weights& mlp) const {
    const auto load_bias = [&](const auto& matrix, int i) {
      return matrix.load_bias(slot, row + get_row_offset(i));
    };
    return {{mlp.get_first_matrix().load_global_scale(slot), mlp.up.load_global_scale(slot)},
            {{load_bias(mlp.get_first_matrix(), 0), load_bias(mlp.get_first_matrix(), 1)},
             {load_bias(mlp.up, 2), load_bias(mlp.up, 3)}}};
  }
};
