// GGUF's K-quants, IQ4 and Q4_0. moe_core/formats/gguf.py defines their scales.
#pragma once

#include "formats/affine.cuh"

// Unsigned integers, of which `kCenter` is the zero point unless a format has minimums.
template <int Bits>
struct IntegerCodes : PackedCodes<Bits> {
  using Affine = AffineDecoder<Bits, 32, float32, float32>;
  static constexpr float kMagicBias = Affine::kMagicBias, kCenter = 1 << Bits - 1, kScaleFactor = 1;
  static constexpr double kFp16Unit = Affine::kFp16Unit;

  static half2 decode_fp16(const WordArray<Bits>& chunk, int j) {
    return Affine::decode_fp16(chunk, j);
  }
  static SplitBf16<1> decode_bf16(const WordArray<Bits>& chunk, int j) {
    return Affine::decode_bf16(chunk, j);
  }
};

// Indices into a table of 16 signed bytes. They decode to the table's values divided by 128.
struct Iq4Codes : PackedCodes<4> {
  static constexpr int kPairStride = 2;
  static constexpr float kCenter = 0, kScaleFactor = 128;
  static constexpr double kFp16Unit = 0x1p-17;

  // Returns each value plus 128 in the low byte of a half, where it is linear as a subnormal. A
  // permutation looks up four codes in eight bytes, so a third one selects the half of the table.
  static uint32 look_up(const WordArray<4>& chunk, int j) {
    const int shift = j / 2 % 2 * 16;
    const uint32 word = chunk.word[j / 4], indices = (word & 0x77777777) >> shift;
    const uint32 bytes = permute_bytes(permute_bytes(0x3f2d1801, 0x766a5d4f, indices),
                                       permute_bytes(0xa6998d81, 0xf1d9c5b5, indices),
                                       lop3_and_or(word >> 1, 0x44444444, 0x32103210) >> shift);
    return __byte_perm(bytes, 0, j % 2 ? 0x4341 : 0x4240);
  }

  static SplitBf16<1> decode_bf16(const WordArray<4>& chunk, int j) {
    return {bfloat162_fma(look_up(chunk, j), broadcast_bf16(0x1p126), broadcast_bf16(-1))};
  }
  // Multiplies by 1, and adds the subnormal -128 * 2^-24.
  static half2 decode_fp16(const WordArray<4>& chunk, int j) {
    return half2_fma({look_up(chunk, j)}, {0x3c003c00}, {0x80808080});
  }
};

// `Factors` takes the place of the offsets. It is None for float scales, int16 for one fp16 factor,
// and int32 for the factors of a scale and of a minimum, which are the halves of a `Scale`.
template <class Codes, int GroupSize, class Scale, class Factors>
struct TwoLevelDecoder : Codes, GroupScales<GroupSize, Scale, Factors> {
  static constexpr int kOffsetGroupSize = 128, kHalfBits = 4 * sizeof(Scale);
  static constexpr bool kHasMinimums = sizeof(Factors) == 4;
  static constexpr bool kHasOffsets = Codes::kCenter != 0, kSplitsScales = true;
  static constexpr float kCodeBound = 512 / Codes::kScaleFactor;

  static float decode_scale(const RawScalar<Scale>& raw, const RawScalar<Factors>& factors) {
    if constexpr (is_present_v<Factors>) {
      const float scale = kHasMinimums ? int(raw.bits % (1 << kHalfBits)) : int8(raw.bits);
      return scale * (to_float(float16{uint16(factors.bits)}) * Codes::kScaleFactor);
    } else {
      return raw.value_or(1) * Codes::kScaleFactor;
    }
  }

  static float decode_offset(const RawScalar<Scale>& raw, const RawScalar<Factors>& factors) {
    if constexpr (kHasMinimums) {
      const float minimum = int((raw.bits >> kHalfBits) % (1 << kHalfBits));
      return -minimum * to_float(float16{uint16(factors.bits >> 16)});
    }
    return kHasOffsets ? -Codes::kCenter * decode_scale(raw, factors) : 0;
  }
};

template <int Bits, int GroupSize, class Scale, class Factors>
using GgufDecoder = TwoLevelDecoder<IntegerCodes<Bits>, GroupSize, Scale, Factors>;

// Without factors, the int16 scales are fp16 bits.
template <int, int GroupSize, class Scale, class Factors>
using Iq4Decoder = TwoLevelDecoder<Iq4Codes, GroupSize,
                                   conditional_t<is_present_v<Factors>, Scale, float16>, Factors>;
