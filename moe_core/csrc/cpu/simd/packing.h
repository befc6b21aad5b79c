// Converts input rows to the layout that a decoder's weights multiply.
#pragma once

#include "cpu/simd/decoders.h"

namespace moe_core::cpu {
namespace {

// Packed position i of a chunk holds its element elements[i], times factors[i].
struct Packing {
  static constexpr int kChunkSize = kTileRows;

  int elements[kChunkSize];
  float factors[kChunkSize];
  bool is_identity;
  // If not 0, each segment starts with its sums over blocks of this many columns.
  int sum_block_size;
};

template <class Decoder>
constexpr Packing kPacking = [] {
  Packing packing{{}, {}, true, Decoder::kUsesBlockSums ? Decoder::kBlockK : 0};
  for (int i = 0; i < Packing::kChunkSize; ++i) {
    const int v = i % Decoder::kBlockK / kLanes, lane = i % kLanes;
    packing.elements[i] = i - lane + get_lane_element<Decoder::kBits>(lane);
    if constexpr (requires { Decoder::get_element(v, lane); })
      packing.elements[i] = i - i % Decoder::kBlockK + Decoder::get_element(v, lane);
    packing.factors[i] = Decoder::get_input_factor(v, lane);
    packing.is_identity &= packing.elements[i] == i && packing.factors[i] == 1;
  }
  return packing;
}();

const Packing& get_packing(Format format) {
  WeightTile tile{};
  tile.format = format;
  const Packing* packing = nullptr;
  dispatch_decoder(
      tile, [&]<class Decoder>(std::type_identity<Decoder>) { packing = &kPacking<Decoder>; });
  return *packing;
}

// Packs columns [first, first + count) of `row`. load_vector(i) returns the vector at column
// first + i, with zeros past `count`.
MOE_INLINE inline void pack_columns(const PackedRow& row, int first, int count, auto load_vector) {
  constexpr int kChunkSize = Packing::kChunkSize;
  const Packing& packing = get_packing(row.format);
  const int block_size = packing.sum_block_size,
            sum_count = block_size ? kSegmentColumns / block_size : 0;
  for (int start = 0; start < count; start += kChunkSize) {
    const int column = first + start, offset = column % kSegmentColumns;
    const int size = count - start > kRowMultiple ? kChunkSize : kRowMultiple;
    float* sums = row.data + column / kSegmentColumns * (kSegmentColumns + sum_count);
    float* packed = sums + sum_count + offset;
    alignas(F32) float chunk[kChunkSize];
    float* values = packing.is_identity ? packed : chunk;
#pragma GCC unroll 1
    for (int i = 0; i < size; i += kLanes) store(values + i, load_vector(start + i));
    if (packing.is_identity) continue;
    for (int i = 0; i < size; i += kLanes) {
      const F32 permuted = make_vector<float>(
          [&](int lane) MOE_INLINE { return chunk[packing.elements[i + lane]]; });
      store(packed + i, permuted * load<F32>(packing.factors + i));
    }
    if (!block_size) continue;
    sums += offset / block_size;
    for (int block = 0; block < size; block += block_size) {
      F32 sum{};
      for (int i = block; i < block + block_size; i += kLanes) sum += load<F32>(chunk + i);
      *sums++ = reduce_sum4(sum, sum, sum, sum)[0];
    }
    if (column + size < row.width) continue;
    for (int i = offset + size; i < kSegmentColumns; i += block_size) *sums++ = 0;
  }
}

}  // namespace
}  // namespace moe_core::cpu
