// Faster decoders of 4-bit codes, for instruction sets that cannot look up 16 floats at once. A
// GEMV is bound by its instruction count, so they take a block's codes in whichever order is
// cheapest, and the inputs are packed to match.
#pragma once

#include "cpu/simd/unpack.h"

namespace moe_core::cpu {
namespace {

// Affine weights, in two instructions per vector: an AND and an FMA.
//
// A lane holds four codes in the mantissa of 1.0f. Masking code i leaves 1 + code * 16^i / 2^23,
// with no shift and no conversion. With s = scale * 2^23, the FMA `masked * s - s` is code * 16^i *
// scale, and the packed input carries the factor 16^-i. The offsets cannot join that FMA without
// rounding, so they multiply the inputs' block sums instead.
template <int BlockK>
struct AffineNibbleDecoder : DecoderDefaults {
  static constexpr int kBits = 4, kBlockK = BlockK;
  static constexpr bool kUsesBlockSums = true;

  // A window of codes gives kWindowVectors vectors. If it is half of a vector, it is broadcast, and
  // the two halves select different codes.
  static constexpr int kWindowBytes = std::min<int>(BlockK / 2, sizeof(U32));
  static constexpr int kWindowVectors = 2 * kWindowBytes / kLanes, kMaskCount = kWindowVectors / 2;

  static constexpr int get_nibble(int v, int lane) {
    return kMaskCount == 4 ? v % 4 : v % 2 * 2 + lane / 4;
  }

  static constexpr int get_element(int v, int lane) {
    const int word = lane / 4 * 8 % (kWindowBytes / 2) + v / kMaskCount % 2 * 4 + lane % 4;
    return v / kWindowVectors * 2 * kWindowBytes + 4 * word + get_nibble(v, lane);
  }

  static constexpr float get_input_factor(int v, int lane) {
    return 1.0f / (1 << 4 * get_nibble(v, lane));
  }

  static constexpr int get_repeated_lane(int lane) { return lane / 2; }

  F32 scale;

  template <int R, int MaxBlocks>
  struct Scales {
    GroupScales<R, MaxBlocks> scales, offsets;

    MOE_INLINE void load_scales(const WeightTile& tile, const int (&rows)[R], int first_block,
                                int block_count) {
      const int shift = BlockK == 64 && tile.format.group_size > BlockK;
      const int first = first_block >> shift, count = block_count >> shift;
      scales.load_float_groups(tile.scales, rows, first, count, 0x1p23f);
      offsets.load_float_groups(tile.biases, rows, first, count);
      if (!shift) return;
      // A group spans two K blocks. Going backwards repeats each value in place.
#pragma GCC unroll 1
      for (int block = (block_count - 1) / kLanes * kLanes; block >= 0; block -= kLanes) {
        static_for<2 * R>([&](auto i) MOE_INLINE {
          float* row = (i % 2 ? offsets : scales).values[i / 2];
          const F32 groups = load<F32>(row + block / 2);
          store(row + block, shuffle<get_repeated_lane>(groups, groups));
        });
      }
    }

    MOE_INLINE AffineNibbleDecoder get_decoder(int r, ptrdiff_t block) const {
      return {{}, splat(scales.values[r][block])};
    }

    // The offsets of kLanes blocks.
    MOE_INLINE F32 get_offsets(int r, ptrdiff_t block) const {
      return load<F32>(offsets.values[r] + block);
    }
  };

  template <int V>
  MOE_INLINE F32 decode_vector(const char* block) const {
    constexpr uint32_t kExponent = 0x3f800000;
    const char* source = block + V / kWindowVectors * kWindowBytes;
    const U32 window = kMaskCount == 4 ? load<U32>(source) : broadcast_bytes<16>(source);
    const U32 words =
        interleave<uint16_t, V / kMaskCount % 2>(window, U32{} + (kExponent | kExponent >> 16));
    const U32 mask = make_vector<uint32_t>(
        [](int lane) MOE_INLINE { return kExponent | 15 << 4 * get_nibble(V, lane); });
    return multiply_fraction((F32)(words & mask), scale);
  }
};

// The low bytes of 16 bfloat16 values, followed by their high bytes.
using ByteTable = std::array<char, 32>;

// Codes that index a ByteTable. Two byte shuffles look up a whole vector of bytes.
struct ByteTableDecoder : DecoderDefaults {
  static constexpr int kBits = 4, kBlockK = 32;

  static constexpr int get_nibble(int v, int lane) { return v / 4 + lane / 4; }

  static constexpr int get_element(int v, int lane) {
    return 2 * (v / 2 % 2 * 8 + lane % 4 * 2 + v % 2) + get_nibble(v, lane);
  }

  template <int V>
  MOE_INLINE static F32 look_up_codes(const char* block, const ByteTable& table) {
    const U32 shifts =
        make_vector<uint32_t>([](int lane) MOE_INLINE { return 4 * get_nibble(V, lane); });
    const U32 codes = broadcast_bytes<16>(block) >> shifts & 0x0f0f0f0f;
    const U32 low = shuffle_bytes(broadcast_bytes<16>(table.data()), codes);
    const U32 high = shuffle_bytes(broadcast_bytes<16>(table.data() + 16), codes);
    const U32 pairs = interleave<uint8_t, V / 2 % 2>(low, high);
    return (F32)(V % 2 ? pairs & 0xffff0000 : pairs << 16);
  }
};

// Codes that index 16 Values, which are exact in bfloat16. A subclass supplies the Scales.
template <const auto& Values>
struct TableNibbleDecoder : ByteTableDecoder {
  static constexpr ByteTable kTable = [] {
    ByteTable table{};
    for (int code = 0; code < 16; ++code) {
      const auto bits = std::bit_cast<uint32_t>(static_cast<float>(Values[code]));
      table[code] = bits >> 16, table[16 + code] = bits >> 24;
    }
    return table;
  }();

  F32 scale;

  template <int V>
  MOE_INLINE F32 decode_vector(const char* block) const {
    return look_up_codes<V>(block, kTable) * scale;
  }
};

// Each e2m1 code times each e8m0 scale, which saves a multiplication per vector.
alignas(32) constexpr auto kMxfp4Tables = [] {
  std::array<ByteTable, 256> tables{};
  for (int scale = 0; scale < 256; ++scale) {
    for (int code = 0; code < 16; ++code) {
      const int unscaled = std::bit_cast<uint32_t>(kE2M1Values[code % 8]) >> 16;
      const int exponent = (unscaled >> 7) + scale - 127, mantissa = unscaled & 0x7f;
      int bits = exponent > 0 ? std::min(exponent << 7 | mantissa, 0x7f80) : 0;
      if (exponent <= 0 && code % 8) bits = (0x80 | mantissa) >> (1 - exponent);  // Subnormal.
      bits = scale == 255 ? 0x7fc0 : code / 8 << 15 | (code % 8 ? bits : 0);
      tables[scale][code] = bits, tables[scale][16 + code] = bits >> 8;
    }
  }
  return tables;
}();

struct Mxfp4NibbleDecoder : ByteTableDecoder {
  const ByteTable* table;

  template <int R, int>
  struct Scales {
    const char* scales[R];

    MOE_INLINE void load_scales(const WeightTile& tile, const int (&rows)[R], int first_block,
                                int block_count) {
      static_for<R>([&](auto r) MOE_INLINE {
        scales[r] = tile.scales.data + rows[r] * tile.scales.stride + first_block;
      });
      prefetch_scales(scales[0], R * block_count);
    }

    MOE_INLINE Mxfp4NibbleDecoder get_decoder(int r, ptrdiff_t block) const {
      return {{}, &kMxfp4Tables[static_cast<uint8_t>(scales[r][block])]};
    }
  };

  template <int V>
  MOE_INLINE F32 decode_vector(const char* block) const {
    return look_up_codes<V>(block, *table);
  }
};

}  // namespace
}  // namespace moe_core::cpu
