// The M tiles of a grouped GEMM, as `SortPairs` writes them. A pair is one token and one of its
// experts.
#pragma once

#include "common/types.cuh"

// `count` pairs of one expert, from index `first` of the sorted pairs.
struct alignas(16) MTile {
  static constexpr int kMaxGroupSize = 8;

  int slot, first, count;
  // A group is consecutive tiles of one expert, which can be interleaved for L2 reuse.
  uint16 group_rank, group_size;

  // Tile `index` of an expert that has `tile_count` tiles.
  static MTile create(int slot, int first, int count, int index, int tile_count) {
    const uint16 rank = uint32(index) % kMaxGroupSize;
    return {slot, first, count, rank, uint16(min(kMaxGroupSize, tile_count - index + rank))};
  }
};

// For a dense GEMM, `sorted_pairs` is null and every pair uses expert 0.
template <int TileM>
struct TileSchedule {
  int64 pair_count, max_tiles;
  const int* sorted_pairs;
  const MTile* tiles;  // `tiles[max_tiles]` holds the tile count and two work counters.

  int get_tile_count() const { return sorted_pairs ? tiles[max_tiles].count : max_tiles; }

  // The two GEMMs after a sort each have a counter, which the sort initializes to zero. ptxas would
  // warp-aggregate an atomicAdd, and so stall on its result immediately.
  uint32 claim_work(bool is_second_gemm) const {
    const int* counter = is_second_gemm ? &tiles[max_tiles].first : &tiles[max_tiles].slot;
    return atomicInc(reinterpret_cast<uint32*>(const_cast<int*>(counter)), 0x7fffffff);
  }

  MTile operator[](int index) const {
    if (sorted_pairs) return tiles[index];
    return MTile::create(0, index * TileM, min(TileM, int(pair_count) - index * TileM), index,
                         max_tiles);
  }

  // Rows at or past `tile.count` repeat the tile's last pair.
  int get_pair(const MTile& tile, int row) const {
    const uint32 index = tile.first + min(row, tile.count - 1);
    return sorted_pairs ? sorted_pairs[index] : index;
  }
};
