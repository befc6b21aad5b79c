// The GGUF formats. Their scales are first expanded to an fp32 scale and offset per group.
#pragma once

#include "cpu/simd/nibble_decoders.h"

namespace moe_core::cpu {
namespace {

// Returns `address`, or a zero-padded copy in `buffer` if a vector there would pass `end`.
MOE_INLINE inline const char* guard_vector(const char* address, const char* end, F32& buffer) {
  if (end - address >= ptrdiff_t{sizeof(F32)}) [[likely]]
    return address;
  buffer = F32{};
  std::memcpy(&buffer, address, end - address);
  return reinterpret_cast<const char*>(&buffer);
}

template <int GroupsPerFactor, int Stride, int First = 0>
constexpr int get_factor_index(int lane) {
  return lane / GroupsPerFactor * Stride + First;
}

// Expands `count` groups of `row_count` rows, from group `first`. Rows are clamped to the tile.
// `unit` multiplies the scales, but not the offsets.
template <int Bits, int GroupSize, bool HasMinimums>
__attribute__((noinline)) void expand_scales(const WeightTile& tile, int first_row, int row_count,
                                             int first, int count, float unit, float* scales,
                                             float* offsets, int stride) {
  constexpr int kGroups = kFactorColumns / GroupSize, kFactorBytes = HasMinimums ? 4 : 2;
  constexpr int kBytes = HasMinimums ? GroupSize / 16 : 1, kHalfBits = 4 * kBytes;
  constexpr float kZeroPoint = 1 << (Bits - 1);
  const RowView integers = tile.scales, factors = tile.biases;
  F32 buffer;
  for (int r = 0; r < row_count; ++r, scales += stride, offsets += stride) {
    const ptrdiff_t row = std::min(first_row + r, tile.row_count - 1);
    const char* scale_row = integers.data + row * integers.stride;
    if (Bits == 4 && !factors.data) {  // One float per group.
      const ScalarType type = uses_iq4_table(tile.format) ? ScalarType::Float16 : integers.type;
      for (int i = 0; i < count; i += kLanes) {
        const char* address = scale_row + (first + i) * get_byte_size(type);
        __builtin_prefetch(address + 1024);
        const F32 scale =
            load_floats({guard_vector(address, integers.end, buffer), type}, 0, kLanes);
        store(scales + i, scale * unit);
        store(offsets + i, scale * -kZeroPoint);
      }
      continue;
    }
    const char* factor_row = factors.data + row * factors.stride;
    __builtin_prefetch(factor_row + first / kGroups * kFactorBytes + 512);
    for (size_t i = 0; i < size_t(count); i += kLanes) {
      const char* address = factor_row + (first + i) / kGroups * kFactorBytes;
      const F32 d = load_as_fp32<ScalarType::Float16>(guard_vector(address, factors.end, buffer));
      address = guard_vector(scale_row + (first + i) * kBytes, integers.end, buffer);
      __builtin_prefetch(address + 1024);
      const I32 packed = (I32)(kBytes == 2 ? zero_extend(load<U16>(address)) : load_bytes(address));
      const I32 integer = HasMinimums ? packed & ((1 << kHalfBits) - 1) : (packed ^ 128) - 128;
      const F32 scale = __builtin_convertvector(integer, F32) *
                        shuffle<get_factor_index<kGroups, kFactorBytes / 2>>(d, d);
      store(scales + i, scale * unit);
      store(offsets + i, HasMinimums ? __builtin_convertvector(-(packed >> kHalfBits), F32) *
                                           shuffle<get_factor_index<kGroups, 2, 1>>(d, d)
                                     : scale * -kZeroPoint);
    }
  }
}

// The Scales of a Decoder that has kGroupSize, kHasMinimums and kScaleUnit.
template <class Decoder, int R, int MaxBlocks>
struct ExpandedScales {
  static constexpr int kGroups = Decoder::kBlockK / Decoder::kGroupSize;
  GroupScales<R, MaxBlocks * kGroups> scales, offsets;

  MOE_INLINE void load_scales(const WeightTile& tile, const int (&rows)[R], int first_block,
                              int block_count) {
    expand_scales<Decoder::kBits, Decoder::kGroupSize, Decoder::kHasMinimums>(
        tile, rows[0], R, first_block * kGroups, block_count * kGroups, Decoder::kScaleUnit,
        scales.values[0], offsets.values[0], scales.kCapacity);
  }

  MOE_INLINE Decoder get_decoder(int r, ptrdiff_t block) const {
    return Decoder::from_groups(scales.values[r] + block * kGroups,
                                offsets.values[r] + block * kGroups);
  }

  MOE_INLINE F32 get_offsets(int r, ptrdiff_t block) const {
    return load<F32>(offsets.values[r] + block);
  }
};

// Integer codes, or IQ4 codes where a table holds 16 floats.
template <int Bits, bool IsIq4 = false>
struct GroupDecoder : DecoderDefaults {
  static constexpr int kBits = Bits, kBlockK = 32, kMask = (1 << Bits) - 1;
  static constexpr int kGroupSize = Bits == 4 || Bits == 5 ? 32 : 16;
  static constexpr bool kHasMinimums = !IsIq4 && has_minimums({FormatMode::KQuant, Bits, 0});
  static constexpr bool kUsesTable = Bits == 4 && kTableSize == 16;
  static constexpr float kScaleUnit = 1;
  static_assert(kUsesTable || !IsIq4);

  template <int R, int MaxBlocks>
  using Scales = ExpandedScales<GroupDecoder, R, MaxBlocks>;

  const float *scales, *offsets;

  MOE_INLINE static GroupDecoder from_groups(const float* scales, const float* offsets) {
    return {{}, scales, offsets};
  }

  static constexpr float get_input_factor(int v, int lane) {
    return kUsesTable ? 1 : 1.0f / get_unshifted_factor<Bits>(v, lane);
  }

  template <int V>
  MOE_INLINE F32 decode_vector(const char* block) const {
    using Unpacker = CodeUnpacker<Bits, kBlockK, V>;
    constexpr int kGroup = V * kLanes / kGroupSize;
    const F32 scale = splat(scales[kGroup]), offset = splat(IsIq4 ? 0 : offsets[kGroup]);
    if constexpr (kUsesTable) {
      const F32 values =
          make_vector<float>([](int i) MOE_INLINE { return IsIq4 ? kIq4Values[i] : i; });
      return lookup_table(fma(values, scale, offset), Unpacker::unpack_codes(block));
    }
    return Unpacker::decode_unshifted(block, scale, offset);
  }
};

// One of the faster 4-bit decoders, with these scales.
template <class Base, bool HasMinimums>
struct NibbleGroupDecoder : Base {
  static constexpr int kGroupSize = 32;
  static constexpr bool kHasMinimums = HasMinimums;
  static constexpr float kScaleUnit = Base::kUsesBlockSums ? 0x1p23f : 1;

  template <int R, int MaxBlocks>
  using Scales = ExpandedScales<NibbleGroupDecoder, R, MaxBlocks>;

  MOE_INLINE static NibbleGroupDecoder from_groups(const float* scales, const float*) {
    return {{{}, splat(*scales)}};
  }
};

constexpr bool kPrefersNibbles = kTableSize < 16;

template <int Bits>
using GgufDecoder =
    std::conditional_t<Bits == 4 && kPrefersNibbles,
                       NibbleGroupDecoder<AffineNibbleDecoder<32>, true>, GroupDecoder<Bits>>;
using Iq4Decoder =
    std::conditional_t<kPrefersNibbles, NibbleGroupDecoder<TableNibbleDecoder<kIq4Values>, false>,
                       GroupDecoder<4, true>>;

}  // namespace
}  // namespace moe_core::cpu
