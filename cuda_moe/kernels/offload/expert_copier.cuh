// Copies experts from pinned host memory into device slots, with zero-copy reads over PCIe.
#pragma once

#include "common/types.cuh"
#include "common/warp.cuh"

// One of an expert's arrays. On the host it can have any alignment, and padding between slots.
struct ExpertArray {
  const char* host;
  int64 host_stride;
  char* device;
  int64 bytes;
};

// Tiles are distributed round-robin over all warps of the grid, continuously across arrays and
// experts, so that small arrays leave no warp idle.
//
// PCIe is the bottleneck, so tiles are aligned in host memory, and misaligned stores are bytewise.
template <class Config>
struct ExpertCopier {
  static constexpr int kVectorBytes = sizeof(uint4), kLineBytes = 128;
  static constexpr int kWarpBytes = kWarpSize * kVectorBytes, kLoadsInFlight = 4;
  static constexpr int kTileBytes = kLoadsInFlight * kWarpBytes;
  static constexpr int kWarps = Config::kThreads / kWarpSize;

  int64 tile = get_warp_index() * gridDim.x + blockIdx.x;

  // Stores the bytes of `vector` that fall within [0, size).
  static void store_clipped(char* dst, int64 size, int64 offset, const uint4& vector) {
    if (uint64(dst + offset) % kVectorBytes == 0 && offset >= 0 && offset + kVectorBytes <= size) {
      *reinterpret_cast<uint4*>(dst + offset) = vector;
      return;
    }
    const uint32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < kVectorBytes; ++i) {
      if (uint64(offset + i) < size) dst[offset + i] = words[i / 4] >> i % 4 * 8;
    }
  }

  static void copy_tile(const char* src, char* dst, int64 size, int64 tile_offset) {
    const int64 lane_offset = tile_offset + get_lane_index() * kVectorBytes;
    uint4 vectors[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64 offset = lane_offset + i * kWarpBytes;
      // Bypass L1, which can hold stale data that the host has since overwritten.
      if (offset > -kVectorBytes && offset < size) {
        vectors[i] = __ldcg(reinterpret_cast<const uint4*>(src + offset));
      }
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      store_clipped(dst, size, lane_offset + i * kWarpBytes, vectors[i]);
    }
  }

  void copy_expert(const ExpertArray (&arrays)[Config::kArrays], int64 host_slot,
                   int64 device_slot) {
#pragma unroll 1
    for (const ExpertArray& array : arrays) {
      const char* src = array.host + host_slot * array.host_stride;
      char* dst = array.device + device_slot * array.bytes;
      const int64 misalignment = uint64(src) % kLineBytes;
      const int64 tile_count = (misalignment + array.bytes + kTileBytes - 1) / kTileBytes;
      for (; tile < tile_count; tile += kWarps * gridDim.x) {
        copy_tile(src, dst, array.bytes, tile * kTileBytes - misalignment);
      }
      tile -= tile_count;
    }
  }
};
