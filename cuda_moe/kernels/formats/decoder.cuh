// The interface of a weight format's decoder, and the base classes that implement most of it.
//
// A decoder has two parts: its codes, and its scales (`GroupScales`). A chunk is 32 consecutive
// codes, which fill `kBits` words. The order within a dot product is arbitrary, so each decoder
// packs into one register the two codes that are cheapest to extract together, `kPairStride` apart.
// These functions return register `j`, of 16, of a chunk, without rounding:
//
//   decode_bf16(chunk, j)       `value + kMagicBias`, in `kSplitTerms` bf16 terms.
//   decode_fp16(chunk, j)       `value * kFp16Unit` in fp16.
//   decode_subnormal(chunk, j, is_shifted)
//                               `value * kSubnormalUnit`, at the low end of bf16's range. It is the
//                               cheapest. `is_shifted` saves shift instructions, and multiplies
//                               each half by `2^get_exponent_shift(j, half)`.
#pragma once

#include "common/registers.cuh"
#include "ptx/arithmetic.cuh"

constexpr int kChunkSize = 32;

// The index within a chunk of the code in the low half of register `j`.
template <int PairStride>
constexpr int get_low_code_index(uint32 j) {
  return j / PairStride * 2 * PairStride + j % PairStride;
}

// Register `j` of a chunk whose codes are paired at `PairStride`, which is the decoder's own stride
// or 1. `decode` returns registers at the decoder's own stride.
template <class Decoder, int PairStride, class Decode>
inline uint32 decode_at_stride(int j, Decode decode) {
  constexpr int kNative = Decoder::kPairStride;
  static_assert(PairStride == kNative || PairStride == 1);
  if (PairStride == kNative) return decode(j);
  const int segment = 2 * j / kNative, native = segment / 2 * kNative + 2 * j % kNative;
  return __byte_perm(decode(native), decode(native + 1), segment % 2 ? 0x7632 : 0x5410);
}

// Codes of `Bits` bits in a little-endian bit stream.
template <int Bits>
struct PackedCodes {
  static constexpr int kBits = Bits, kSplitTerms = 1;
  static constexpr int kPairStride = Bits == 1 ? 16 : Bits == 2 ? 8 : Bits <= 4 ? 4 : 2;
  static constexpr float kMagicBias = 0;
  // If true, `decode_subnormal` does not preserve NaN, and the decoder defines `has_nan(chunk)`.
  static constexpr bool kHasNanCodes = false;

  static constexpr int get_exponent_shift(int, int) { return 0; }

  // The two codes of register `j`, in the low bits of each half. The higher bits are not cleared.
  static uint32 extract_pair(const WordArray<Bits>& chunk, int j) {
    const int bit = j / kPairStride * 2 * kPairStride * Bits;
    const uint32 segments =
        kPairStride * Bits == 16
            ? chunk.word[bit / 32]
            : __byte_perm(extract_word(chunk, bit), extract_word(chunk, bit + kPairStride * Bits),
                          0x5410);
    return segments >> j % kPairStride * Bits;
  }

  static uint32 extract_word(const WordArray<Bits>& chunk, int bit) {
    return __funnelshift_r(chunk.word[bit / 32], chunk.word[const_min(bit / 32 + 1, Bits - 1)],
                           bit % 32);
  }
};

// `weight = code * scale + offset`, with one scale and one offset per `GroupSize` codes.
//
// Main loops move `Scale` and `Offset` as raw bits, and convert them only through these functions.
// A decoder redefines the functions for other encodings: two-level scales keep their second level
// in `Offset`, with one per `kOffsetGroupSize` codes.
template <int GroupSize, class ScaleType, class OffsetType = None>
struct GroupScales {
  using Scale = ScaleType;
  using Offset = OffsetType;
  static constexpr int kGroupSize = GroupSize, kOffsetGroupSize = GroupSize;
  static constexpr bool kHasScales = is_present_v<Scale>, kHasOffsets = is_present_v<Offset>;

  // No code, and no constant by which a fast path multiplies a scale, exceeds this.
  static constexpr float kCodeBound = 512;

  // Each of these enables a fast path of `RowDequantizer`. Without any, it dequantizes in fp32.
  // `code * scale` is exact in bf16 and fp16, apart from range, and there are no offsets:
  static constexpr bool kHasExactProducts = false;
  // Scales and offsets are exact in bf16:
  static constexpr bool kHasBf16Scales = false;
  // Codes are unsigned integers, and scales and offsets are exact in fp16, apart from range:
  static constexpr bool kSupportsFp16Fma = false;
  // Scales need two bf16 terms. `code - kCenter` is exact in bf16, and offsets are `-kCenter *
  // scale` unless `kHasMinimums`:
  static constexpr bool kSplitsScales = false;

  // For the bf16 fast paths: the initial power of two that multiplies scales, and a mask of the raw
  // scale bits that are set if that multiplication can overflow.
  static constexpr float kBf16Multiplier = 1;
  static constexpr uint32 kScaleOverflowMask = 0;

  static float decode_scale(const RawScalar<Scale>& raw, const RawScalar<Offset>&) {
    return raw.value_or(1);
  }
  static float decode_offset(const RawScalar<Scale>&, const RawScalar<Offset>& raw) {
    return raw.value_or(0);
  }
  static bfloat162 decode_scale_bf16(const RawScalar<Scale>& raw) { return raw.to_bfloat162(); }
  static bfloat162 decode_offset_bf16(const RawScalar<Offset>& raw) { return raw.to_bfloat162(); }
};

// The scales of the OCP microscaling (MX) formats.
template <class Codes>
struct MicroscalingDecoder : Codes, GroupScales<32, e8m0> {
  static constexpr bool kHasExactProducts = true;
  static constexpr float kBf16Multiplier = 1 / Codes::kSubnormalUnit;
  static constexpr uint32 kScaleOverflowMask = 0x80;  // The top exponent bit: scale >= 2.
};
