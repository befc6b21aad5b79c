// Gathers an M tile's packed input rows into shared memory with cp.async, one K block at a time.
#pragma once

#include "gemm/mma_policy.cuh"
#include "gemm/rows.cuh"
#include "gemm/tile_schedule.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/sync.cuh"

// `Threads` threads copy every `BlockStride`th K block, with eight lanes per row. Each row's source
// pointer has its own registers, because copies that reuse one address register are serialized.
template <class Config, int Threads, int BlockStride = 1>
struct InputLoader {
  using Rows = PackedRows<typename Config::Experts, Config::kSplitTerms>;
  using Stage = InputStage<Config::kTileM, Config::kSplitTerms>;
  static constexpr int kLanesPerRow = Stage::kVectorsPerRow / 2;
  static constexpr int kRowsPerPass = Threads / kLanesPerRow;
  static constexpr int kPasses = ceil_div(Config::kTileM, kRowsPerPass);
  static constexpr int kIncrement = BlockStride * kBlockK / 2;

  // Pre-incremented. With a post-increment, ptxas would duplicate the registers for each copy.
  const uint32* src[kPasses];
  uint32 dst;
  int remaining_rows;  // From this thread's first row.

  InputLoader(const Stage& first_stage, const Rows& x, const TileSchedule<Config::kTileM>& schedule,
              const MTile& tile, uint32 first_block = 0) {
    const uint32 vector = threadIdx.x % kLanesPerRow, row = threadIdx.x % Threads / kLanesPerRow;
    const Rows rows = x.offset_by(first_block * kBlockK + vector * Stage::kVectorLength);
    dst = keep_in_register(first_stage.get_address(row, vector));
    remaining_rows = keep_in_register(tile.count - int(row));
    const MTile remainder = {tile.slot, tile.first + int(row), remaining_rows};
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const uint32 pair = schedule.get_pair(remainder, i * kRowsPerPass);
      src[i] = rows.get_pointer(pair / Config::kPairsPerRow, 0) - kIncrement;
    }
  }

  // Rows past the tile's count keep stale data, which affects only their own MMA columns.
  void copy_next_block(uint32 stage) {
    const uint32 stage_dst = dst + stage * BlockStride * sizeof(Stage);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      src[i] = keep_in_register(src[i] + kIncrement);
#pragma unroll
      for (int j = 0; j < 2 * Config::kSplitTerms; ++j) {
        const int term = j / 2, vectors = j % 2 * kLanesPerRow;
        if (i * kRowsPerPass < remaining_rows) {
          cp_async<16>(Stage::offset_address(stage_dst, term, i * kRowsPerPass, vectors),
                       src[i] + (term * Rows::kPositions + vectors * Stage::kVectorLength) / 2);
        }
      }
    }
  }
};
