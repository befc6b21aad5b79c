// E4M3 codes: MXFP8, and FP8 with float scales.
#pragma once

#include "formats/decoder.cuh"

// The codes are shifted into the bit fields of bf16 or fp16, subnormals included. NaN is detected
// by adding 1 to the magnitude: only 0x7f carries.
struct E4M3Codes : PackedCodes<8> {
  static constexpr double kSubnormalUnit = 0x1p-120, kFp16Unit = 0x1p-8;
  static constexpr bool kHasNanCodes = true;

  // Decodes NaN as 480, so callers also check `has_nan`.
  static bfloat162 decode_subnormal(const WordArray<8>& chunk, int j, bool = false) {
    const uint32 codes = extract_pair(chunk, j);
    return lop3_and_or(codes << 8, 0x80008000, codes << 4 & 0x07f007f0);
  }

  static bool has_nan(const WordArray<8>& chunk) {
    uint32 carries = 0;
#pragma unroll
    for (uint32 word : chunk.word) carries |= (word & 0x7f7f7f7f) + 0x01010101;
    return carries & 0x80808080;
  }

  // The carry sets the top bit of fp16's exponent, which makes the result NaN.
  static half2 decode_fp16(const WordArray<8>& chunk, int j) {
    const uint32 codes = extract_pair(chunk, j), magnitudes = codes << 7 & 0x3f803f80;
    const uint32 values = lop3_and_or(codes << 8, 0x80008000, magnitudes);
    return {lop3_and_or(magnitudes + 0x00800080, 0x40004000, values)};
  }

  static SplitBf16<1> decode_bf16(const WordArray<8>& chunk, int j) {
    const bfloat162 codes = decode_subnormal(chunk, j);
    // The carry is bit 11. Multiplying by 15 copies it to the four high exponent bits.
    const uint32 nan_bits = ((codes + 0x00100010) & 0x08000800) * 15;
    return {bfloat162_scale(codes | nan_bits, 1 / kSubnormalUnit)};
  }
};

using Mxfp8Decoder = MicroscalingDecoder<E4M3Codes>;

template <int Bits, int GroupSize, class Scale, class Offset>
struct Fp8Decoder : E4M3Codes, GroupScales<GroupSize, Scale> {
  static_assert(Bits == 8 && !is_present_v<Offset>, "fp8 has 8 bits and no offsets");

  static constexpr bool kHasBf16Scales = is_same_v<Scale, bfloat16>;
  static constexpr bool kSplitsScales = !kHasBf16Scales, kHasMinimums = false;
  static constexpr float kCenter = 0;
  static constexpr float kBf16Multiplier = 1 / kSubnormalUnit;
  static constexpr uint32 kScaleOverflowMask = 0x4000;  // The top exponent bit: |scale| >= 2.
};
