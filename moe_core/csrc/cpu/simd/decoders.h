// One decoder per format. A row is decoded in K blocks of kBlockK weights that share a scale.
//
//   Scales<R, MaxBlocks>            The fp32 scales of a K slice of R rows.
//     load_scales(tile, rows, first_block, block_count)
//     get_decoder(r, block)         The decoder of one K block of the slice.
//   decode_vector<V>(codes)         The dequantized weights of that block's vector V.
//   get_output_scale(tile)          A second-level scale, applied after accumulation.
//   get_element(v, lane)           Optional: the element of the block that a lane holds.
#pragma once

#include "cpu/simd/gguf_decoders.h"
#include "cpu/simd/nibble_decoders.h"

namespace moe_core::cpu {
namespace {

template <ScalarType Type>
struct DenseDecoder : DecoderDefaults {
  static constexpr int kBits = 8 * get_byte_size(Type), kBlockK = 32;
  static constexpr bool kHasPartialBlocks = true;

  template <int R, int>
  struct Scales {
    MOE_INLINE void load_scales(const WeightTile&, const int (&)[R], int, int) {}
    MOE_INLINE DenseDecoder get_decoder(int, ptrdiff_t) const { return {}; }
  };

  template <int V>
  MOE_INLINE F32 decode_vector(const char* codes) const {
    return load_as_fp32<Type>(codes + V * kLanes * get_byte_size(Type));
  }
};

// weight = code * scale + offset
template <int Bits, int BlockK>
struct AffineDecoder : DecoderDefaults {
  static constexpr int kBits = Bits, kBlockK = BlockK, kMask = (1 << Bits) - 1;
  static constexpr bool kUsesTable = kMask < kTableSize;
  static constexpr bool kSkipsShift = kHasByteShuffle && (Bits == 5 || Bits == 6);

  static constexpr float get_input_factor(int v, int lane) {
    return kSkipsShift ? 1.0f / get_unshifted_factor<Bits>(v, lane) : 1;
  }

  F32 scale_or_table, offset;

  template <int R, int MaxBlocks>
  struct Scales {
    GroupScales<R, MaxBlocks> scales, offsets;
    int group_shift;  // A group spans 1 << group_shift K blocks.

    MOE_INLINE void load_scales(const WeightTile& tile, const int (&rows)[R], int first_block,
                                int block_count) {
      group_shift = tile.format.group_size / (2 * BlockK);
      const int first = first_block >> group_shift, count = block_count >> group_shift;
      scales.load_float_groups(tile.scales, rows, first, count);
      offsets.load_float_groups(tile.biases, rows, first, count);
    }

    // The table is periodic, so the bits above a code need no mask.
    MOE_INLINE AffineDecoder get_decoder(int r, ptrdiff_t block) const {
      const ptrdiff_t group = block >> group_shift;
      const F32 scale = splat(scales.values[r][group]), bias = splat(offsets.values[r][group]);
      if constexpr (!kUsesTable) return {{}, scale, bias};
      const F32 codes = make_vector<float>([](int i) MOE_INLINE { return i & kMask; });
      return {{}, fma(codes, scale, bias), bias};
    }
  };

  template <int V>
  MOE_INLINE F32 decode_vector(const char* block) const {
    using Unpacker = CodeUnpacker<Bits, BlockK, V>;
    if constexpr (kSkipsShift) return Unpacker::decode_unshifted(block, scale_or_table, offset);
    const U32 codes = Unpacker::unpack_codes(block);
    if constexpr (kUsesTable) return lookup_table(scale_or_table, codes);
    const I32 masked = (I32)(Bits == 8 ? codes : codes & kMask);
    return fma(__builtin_convertvector(masked, F32), scale_or_table, offset);
  }
};

template <int Bits, int BlockK>
using FastestAffineDecoder =
    std::conditional_t < Bits == 4 &&
    kTableSize<16, AffineNibbleDecoder<BlockK>, AffineDecoder<Bits, BlockK>>;

template <int GroupSize, ScalarType ScaleType>
struct E2M1Decoder : DecoderDefaults {
  static constexpr int kBits = 4, kBlockK = GroupSize;

  template <int R, int MaxBlocks>
  using Scales = BlockScales<E2M1Decoder, ScaleType, R, MaxBlocks>;

  F32 scale_or_table;

  MOE_INLINE static E2M1Decoder from_scale(float scale) {
    return {{}, kTableSize ? load<F32>(kE2M1Values) * scale : splat(scale)};
  }

  template <int V>
  MOE_INLINE F32 decode_vector(const char* block) const {
    const U32 codes = CodeUnpacker<4, kBlockK, V>::unpack_codes(block);
    if constexpr (kTableSize == 16) return lookup_table(scale_or_table, codes);
    const U32 sign = codes << 28 & 0x80000000;
    if constexpr (kTableSize == 8) return (F32)((U32)lookup_table(scale_or_table, codes) ^ sign);
    // Decoded as normal floats, the subnormal codes 0 and 1 give 0.5 and 0.75; 2n - 1 fixes them.
    const F32 normal = (F32)(((codes & 7) << 22) + (126 << 23));
    const F32 magnitude = normal < 1 ? normal + normal - 1 : normal;
    return (F32)((U32)magnitude ^ sign) * scale_or_table;
  }
};

using Mxfp4Decoder =
    std::conditional_t <
    kTableSize<16 && kHasByteShuffle, Mxfp4NibbleDecoder, E2M1Decoder<32, ScalarType::E8M0>>;

struct Nvfp4Decoder : E2M1Decoder<16, ScalarType::E4M3> {
  static float get_output_scale(const WeightTile& tile) {
    const char* global_scale = tile.global_scale.data;
    return global_scale ? load<float>(global_scale) / kNvfp4GlobalScaleDivisor : 1;
  }
};

struct Mxfp8Decoder : DecoderDefaults {
  static constexpr int kBits = 8, kBlockK = 32;

  template <int R, int MaxBlocks>
  using Scales = BlockScales<Mxfp8Decoder, ScalarType::E8M0, R, MaxBlocks>;

  float scale;

  MOE_INLINE static Mxfp8Decoder from_scale(float scale) { return {{}, scale}; }

  template <int V>
  MOE_INLINE F32 decode_vector(const char* codes) const {
    return load_as_fp32<ScalarType::E4M3>(codes + V * kLanes) * scale;
  }
};

// The same codes with a float scale per group of one, two or four K blocks.
struct Fp8Decoder : DecoderDefaults {
  static constexpr int kBits = 8, kBlockK = 32;

  float scale;

  template <int R, int MaxBlocks>
  struct Scales {
    GroupScales<R, MaxBlocks> scales;
    int group_shift;

    MOE_INLINE void load_scales(const WeightTile& tile, const int (&rows)[R], int first_block,
                                int block_count) {
      group_shift = tile.format.group_size / (2 * kBlockK);
      scales.load_float_groups(tile.scales, rows, first_block >> group_shift,
                               block_count >> group_shift);
    }

    MOE_INLINE Fp8Decoder get_decoder(int r, ptrdiff_t block) const {
      return {{}, scales.values[r][block >> group_shift]};
    }
  };

  template <int V>
  MOE_INLINE F32 decode_vector(const char* codes) const {
    return load_e4m3_unscaled(codes + V * kLanes) * scale;
  }

  static float get_output_scale(const WeightTile&) { return 256; }
};

// Calls body(std::type_identity<Decoder>()) with the decoder of the tile's format.
template <class Body>
inline void dispatch_decoder(const WeightTile& tile, Body body) {
  switch (tile.format.mode) {
    case FormatMode::Dense:
      return dispatch_float_type(
          tile.weight.type, [&](auto type) { body(std::type_identity<DenseDecoder<type>>()); });
    case FormatMode::Affine:
      return static_for<8>([&](auto i) {
        if constexpr (constexpr int bits = i + 1; bits != 7) {
          if (tile.format.bits != bits) return;
          // Larger blocks load fewer scales, which is worth their code only in these cases.
          if constexpr (bits == 4 || kLanes == 16) {
            if (tile.format.group_size > 32)
              return body(std::type_identity<FastestAffineDecoder<bits, 64>>());
          }
          body(std::type_identity<FastestAffineDecoder<bits, 32>>());
        }
      });
    case FormatMode::Fp8:
      return body(std::type_identity<Fp8Decoder>());
    case FormatMode::Mxfp4:
      return body(std::type_identity<Mxfp4Decoder>());
    case FormatMode::Mxfp8:
      return body(std::type_identity<Mxfp8Decoder>());
    case FormatMode::Nvfp4:
      return body(std::type_identity<Nvfp4Decoder>());
    case FormatMode::KQuant:
    case FormatMode::Q4_0:
      return static_for<5>([&](auto i) {
        if (tile.format.bits == i + 2) body(std::type_identity<GgufDecoder<i + 2>>());
      });
    case FormatMode::Iq4Xs:
    case FormatMode::Iq4Nl:
      return body(std::type_identity<Iq4Decoder>());
  }
}

}  // namespace
}  // namespace moe_core::cpu
