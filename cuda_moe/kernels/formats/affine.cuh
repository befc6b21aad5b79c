// Unsigned integer codes with float scales and offsets: MLX's affine quantization.
#pragma once

#include "formats/decoder.cuh"

template <int Bits, int GroupSize, class Scale, class Offset>
struct AffineDecoder : PackedCodes<Bits>, GroupScales<GroupSize, Scale, Offset> {
  static_assert(Bits >= 1 && Bits <= 8 && Bits != 7, "Bits must be 1 to 6, or 8");
  static_assert(GroupSize == 32 || GroupSize == 64 || GroupSize == 128,
                "GroupSize must be 32, 64 or 128");

  using Base = PackedCodes<Bits>;
  using Base::extract_pair, Base::extract_word, Base::kPairStride;

  static constexpr float kMagicBias = Bits < 8 ? 128 : -128;
  static constexpr double kSubnormalUnit = 0x1p-133, kFp16Unit = 0x1p-24;

  static constexpr bool kHasBf16Scales = is_same_v<Scale, bfloat16> && is_same_v<Offset, bfloat16>;
  static constexpr bool kSupportsFp16Fma = sizeof(Scale) == 2 && sizeof(Offset) == 2;
  static constexpr float kBf16Multiplier = 0x1p126;     // 1 / kSubnormalUnit overflows.
  static constexpr uint32 kScaleOverflowMask = 0x4000;  // The top exponent bit: |scale| >= 2.

  static constexpr int get_bit_offset(int j, int half) {
    return (get_low_code_index<kPairStride>(j) + half * kPairStride) * Bits;
  }

  // Subnormals and the first normal binade have the same spacing, so the low eight bits are linear.
  // Each distinct shift costs one multiplication of the scale, so more than four save nothing.
  static constexpr int kShiftCount = const_min(4, 8 / Bits);
  static constexpr int get_exponent_shift(int j, int half) {
    return Bits <= 4 ? j % kShiftCount * Bits : get_bit_offset(j, half) % 4;
  }

  static bfloat162 decode_subnormal(const WordArray<Bits>& chunk, int j, bool is_shifted) {
    constexpr uint32 kMask = (1 << Bits) - 1;
    if (!is_shifted) return extract_pair(chunk, j) & kMask * 0x10001;
    const uint32 masks = kMask << get_exponent_shift(j, 0) | kMask << get_exponent_shift(j, 1) + 16;
    if (Bits <= 4 || Bits == 8) return extract_pair(chunk, j - j % kShiftCount) & masks;
    // Each code lies within one byte, either of its word or of that word shifted by four bits.
    const auto get_word = [&](int bit) { return extract_word(chunk, bit & ~31 | bit & 4); };
    const int low = get_bit_offset(j, 0), high = get_bit_offset(j, 1);
    return __byte_perm(get_word(low), get_word(high), low / 8 % 4 | 4 + high / 8 % 4 << 8) & masks;
  }

  static half2 decode_fp16(const WordArray<Bits>& chunk, int j) {
    return {decode_subnormal(chunk, j, false)};
  }

  // Magic-number conversion: the seven mantissa bits of the bf16 128 (0x4300) have a spacing of 1.
  static SplitBf16<1> decode_bf16(const WordArray<Bits>& chunk, int j) {
    const uint32 codes = extract_pair(chunk, j);
    const bfloat162 value =
        lop3_and_or(codes, ((1 << const_min(Bits, 7)) - 1) * 0x10001, 0x43004300);
    if constexpr (Bits < 8) return {value};
    // The inverted eighth bit changes the addend from -128 (0xc300) to -256 (0xc380).
    return {bfloat162_fma(value, broadcast_bf16(1), lop3_and_or(~codes, 0x00800080, 0xc300c300))};
  }
};
