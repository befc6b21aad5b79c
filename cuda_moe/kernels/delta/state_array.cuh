// Moves recurrent states between global memory and register tiles.
#pragma once

#include "ptx/memory.cuh"

// A register tile is [4 values][4 keys], so that accesses can be vectorized along either axis.
constexpr int kStateTileSize = 4;
using StateTile = float[kStateTileSize][kStateTileSize];

enum class VectorAxis { none, keys, values };

// `Layout` has kVectorAxis, kHeadStride, kValueStride and kKeyStride.
template <class Config, class Layout>
struct StateArray {
  using T = typename Config::State;
  static constexpr int kTile = kStateTileSize;
  static constexpr bool kIsKeyMajor = Layout::kVectorAxis != VectorAxis::values;
  static constexpr int kVectorLength = Layout::kVectorAxis == VectorAxis::none ? 1 : kTile;

  struct alignas(kVectorLength * sizeof(T)) Vector {
    T elements[kVectorLength];
  };

  T* data;
  int64 stride;  // Between slots.

  // Calls `visit(vector, get_register)` for each in-bounds vector in memory. `get_register(i)`
  // refers to the tile element that corresponds to element i of the vector.
  template <int Count, class Visitor>
  void for_each_vector(StateTile (&tiles)[Count], int64 slot, int head, int value, int key,
                       Visitor visit) const {
    T* origin = data + slot * stride + head * int64(Layout::kHeadStride) +
                value * int64(Layout::kValueStride) + key * int64(Layout::kKeyStride);
#pragma unroll
    for (int index = 0; index < Count * kTile * kTile; index += kVectorLength) {
      const int tile = index / kTile % Count, outer = index / kTile / Count, inner = index % kTile;
      const int v = kIsKeyMajor ? outer : inner, k = kIsKeyMajor ? inner : outer;
      const int key_offset = tile * Config::kLanesPerValue * kTile + k;
      if (Config::kIsRagged &&
          (value + v >= Config::kValueDim || key + key_offset >= Config::kKeyDim)) {
        continue;
      }
      visit(*reinterpret_cast<Vector*>(origin + v * int64(Layout::kValueStride) +
                                       key_offset * int64(Layout::kKeyStride)),
            [&](int i) -> float& {
              return tiles[tile][kIsKeyMajor ? v : v + i][kIsKeyMajor ? k + i : k];
            });
    }
  }

  template <int Count>
  void prefetch(StateTile (&tiles)[Count], int64 slot, int head, int value, int key) const {
    for_each_vector(tiles, slot, head, value, key,
                    [](Vector& vector, auto) { prefetch_l2(&vector); });
  }

  template <int Count>
  void load(StateTile (&tiles)[Count], int64 slot, int head, int value, int key) const {
    for_each_vector(tiles, slot, head, value, key, [](Vector vector, auto get_register) {
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) get_register(i) = to_float(vector.elements[i]);
    });
  }

  template <int Count>
  void store(StateTile (&tiles)[Count], int64 slot, int head, int value, int key) const {
    for_each_vector(tiles, slot, head, value, key, [](Vector& vector, auto get_register) {
      Vector rounded;
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) rounded.elements[i] = from_float<T>(get_register(i));
      vector = rounded;
    });
  }
};
