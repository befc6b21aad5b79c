// Two implementations of one MMA step: a warp tile's weights in registers, times an M tile's inputs
// in shared memory. A fragment is 8 rows of the M tile, which are the 8 columns of one MMA.
#pragma once

#include "common/warp.cuh"
#include "gemm/weight_matrix.cuh"
#include "ptx/wgmma.cuh"

// One K block of an M tile's inputs, in wgmma's 128-byte swizzle. Each of 8 rows stores its 16-byte
// vectors in a different order, so that a column of vectors has no bank conflicts.
template <int TileM, int SplitTerms>
struct alignas(1024) InputStage {
  static constexpr int kSplitTerms = SplitTerms;
  static constexpr int kVectorLength = 8, kVectorsPerRow = kBlockK / kVectorLength;

  uint4 vectors[SplitTerms][2][TileM / kMmaColumns][kMmaColumns][8];

  uint32 get_address(uint32 row, uint32 vector) const {
    return offset_address(to_shared_address(this), 0, row, vector);
  }

  // Offsets a swizzled address. The swizzle is an XOR, so neither the sum of the rows nor that of
  // the vectors may carry within its low three bits.
  static uint32 offset_address(uint32 address, int term, uint32 rows, uint32 vectors) {
    const uint32 atoms = (2 * term + vectors / 8) * (TileM / kMmaColumns) + rows / 8;
    return (address ^ (rows % 8 * 128 + (vectors ^ rows) % 8 * 16)) + atoms * 1024;
  }
};

// mma.sync, on any architecture.
struct MmaSyncPolicy {
  template <int Fragments, class Stage, class A, class B>
  static void issue(Accumulator* first_acc, Accumulator* second_acc, const A& first_weights,
                    const B& second_weights, const Stage& stage, int step) {
    const uint32 lane_address = stage.get_address(get_lane_index() / 16 * 8 + get_lane_index() % 8,
                                                  get_lane_index() / 8 % 2);
#pragma unroll
    for (int fragment = 0; fragment < Fragments; fragment += 2) {
      const bool is_single = fragment + 1 == Fragments;
      SplitBf16<Stage::kSplitTerms> x[2][2];
#pragma unroll
      for (int t = 0; t < Stage::kSplitTerms; ++t) {
        const uint32 address =
            Stage::offset_address(lane_address, t, fragment * kMmaColumns, 2 * step);
        if (is_single) {
          ldmatrix_x2(x[0][0].term[t], x[0][1].term[t], address);
        } else {
          ldmatrix_x4(x[0][0].term[t], x[0][1].term[t], x[1][0].term[t], x[1][1].term[t], address);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 - is_single; ++i) {
        mma_with_promotion(first_acc[fragment + i], first_weights, x[i]);
        mma_with_promotion(second_acc[fragment + i], second_weights, x[i]);
      }
    }
  }

  template <int Fragments>
  static void wait(Accumulator*, Accumulator*) {}
};

// Hopper's wgmma. Four warps issue it together, and it overlaps with dequantizing the next step.
struct WgmmaPolicy {
  // On return, the previous step is complete, and its weight registers can be reused.
  template <int Fragments, class Stage, class A, class B>
  static void issue(Accumulator* first_acc, Accumulator* second_acc, const A& first_weights,
                    const B& second_weights, const Stage& stage, int step) {
    wgmma_fence();
    issue_tile<Fragments>(first_acc, first_weights, stage, step);
    issue_tile<Fragments>(second_acc, second_weights, stage, step);
    wgmma_commit();
    wgmma_wait<1>();
  }

  template <int Fragments>
  static void wait(Accumulator* first_acc, Accumulator* second_acc) {
    wgmma_wait<0>();
    // Operand fence: the compiler must not read an accumulator before the wait.
#pragma unroll
    for (int i = 0; i < 4 * Fragments; ++i) {
      asm volatile(""
                   : "+f"(first_acc[i / 4][i / 2 % 2][i % 2]),
                     "+f"(second_acc[i / 4][i / 2 % 2][i % 2]));
    }
  }

  template <int Fragments, class W, class Stage>
  static void issue_tile(Accumulator* acc, const W (&w)[2][2], const Stage& stage, int step) {
    // The matrix descriptor has the address and the 1024-byte stride between swizzle atoms, both in
    // units of 16 bytes. Bit 62 selects the 128-byte swizzle.
    constexpr uint64 kDescriptor = 1ull << 62 | uint64(1024 / 16) << 32;
    const uint32 base = to_shared_address(&stage) / 16;
    for_each_cross_term<sizeof(W) / sizeof(uint32), Stage::kSplitTerms>([&](int i, int j) {
      const uint32 offset =
          &stage.vectors[j][step / 4][0][0][step % 4 * 2] - &stage.vectors[0][0][0][0][0];
      wgmma<Fragments>(acc, w[0][0].term[i], w[1][0].term[i], w[0][1].term[i], w[1][1].term[i],
                       kDescriptor | base + offset);
    });
  }
};
