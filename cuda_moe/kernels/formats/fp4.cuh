// E2M1 codes: MXFP4 and NVFP4.
#pragma once

#include "formats/decoder.cuh"

// The codes are shifted into the bit fields of bf16 or fp16, subnormals included. A multiplication
// then corrects the exponent bias.
struct E2M1Codes : PackedCodes<4> {
  static constexpr double kSubnormalUnit = 0x1p-126, kFp16Unit = 0x1p-14;

  // Signs must shift six bits further than magnitudes. One select does that for two registers.
  static bfloat162 decode_subnormal(const WordArray<4>& chunk, int j, bool = false) {
    const uint32 word = chunk.word[j / 4];
    const uint32 merged = j % 4 < 2 ? lop3_select(0x88008800, word << 8, word << 2)
                                    : lop3_select(0x88008800, word, word >> 6);
    return (j % 2 ? merged : merged << 4) & 0x81c081c0;
  }

  // In fp16, signs must shift three bits further than magnitudes.
  static half2 decode_fp16(const WordArray<4>& chunk, int j) {
    const uint32 word = chunk.word[j / 4];
    const uint32 merged = j % 2 ? lop3_select(0x80808080, word, word >> 3)
                                : lop3_select(0x80808080, word << 4, word << 1);
    return {(j % 4 < 2 ? merged << 8 : merged) & 0x8e008e00};
  }

  static SplitBf16<1> decode_bf16(const WordArray<4>& chunk, int j) {
    return {bfloat162_scale(decode_subnormal(chunk, j), 1 / kSubnormalUnit)};
  }
};

using Mxfp4Decoder = MicroscalingDecoder<E2M1Codes>;

// Two-level scales: an E4M3 per group, and optionally an fp32 per expert.
struct Nvfp4Decoder : E2M1Codes, GroupScales<16, e4m3> {
  static constexpr bool kHasExactProducts = true;
  static constexpr float kBf16Multiplier = 0x1p118;  // No E4M3 scale overflows with this.

  // The stored value is the tensor's amax, which maps to the largest E2M1 times the largest E4M3.
  static float decode_global_scale(float amax) { return amax * (1.0f / (6 * 448)); }
};
