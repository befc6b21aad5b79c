// Dequantizes the chunks of one weight row into MMA operands. Each weight is rounded once.
#pragma once

#include "gemm/weight_iterator.cuh"

// Subnormal decoding and fp16 operands both lack exponent range, so on those paths the row's scales
// are multiplied by `multiplier`, a power of two. It starts high, and decreases whenever a scale
// would overflow. The accumulator is then rescaled, as in online softmax.
template <class Layout, class Config>
struct RowDequantizer {
  using Decoder = typename Layout::Decoder;
  using Chunk = ScaledChunk<Layout>;

  static constexpr bool kScalesToFp16 = Config::kUsesFp16 && Decoder::kHasScales;
  // One bf16 FMA of a subnormal code, its scale and its offset.
  static constexpr bool kUsesBf16Fma =
      !Config::kUsesFp16 &&
      (Decoder::kHasExactProducts || (Config::kSplitTerms == 1 && Decoder::kHasBf16Scales));
  // One fp16 multiplication. The scale is multiplied by 256, which leaves headroom for any code.
  static constexpr bool kUsesFp16Mul = kScalesToFp16 && Decoder::kHasExactProducts;

  // Operands are `weight * multiplier * kUnit`.
  static constexpr double get_unit() {
    if constexpr (kUsesFp16Mul) return 256 * Decoder::kFp16Unit;
    if constexpr (kUsesBf16Fma) return Decoder::kSubnormalUnit;
    return 1;
  }
  static constexpr double kUnit = get_unit();

  float multiplier = kScalesToFp16 ? 0x1p100 : kUsesBf16Fma ? Decoder::kBf16Multiplier : 1;

  // 1 / (multiplier * kUnit), in steps because 1 / kUnit can overflow fp32.
  float get_output_scale() const {
    return invert_power_of_two(multiplier) * float(0x1p-7 / kUnit) * 0x1p7f;
  }

  // The magnitude that must stay in range.
  static float get_bound(const Chunk& chunk) {
    float amax = 0, offset_amax = fabsf(Decoder::decode_offset(chunk.scales[0], chunk.offset));
#pragma unroll
    for (int i = 0; i < Chunk::kScaleCount; ++i) {
      amax = fmaxf(amax, fabsf(Decoder::decode_scale(chunk.scales[i], chunk.offset)));
      const float offset = Decoder::decode_offset(chunk.scales[i], chunk.offset);
      if (i > 0) offset_amax = fmaxf(offset_amax, fabsf(offset));
    }
    return kScalesToFp16 ? amax * Decoder::kCodeBound + offset_amax : amax;
  }

  // Nonzero if `get_safe_multiplier` can be less than `multiplier`.
  uint32 may_overflow(const Chunk& chunk) const {
    if constexpr (kScalesToFp16) return get_bound(chunk) * multiplier > 65000;
    if constexpr (kUsesBf16Fma) return chunk.scales[0].bits & Decoder::kScaleOverflowMask;
    return 0;
  }

  // Collective over the row's quad. In fp16 it leaves headroom for scales to grow fourfold.
  float get_safe_multiplier(const Chunk& chunk) const {
    if constexpr (!kScalesToFp16 && !kUsesBf16Fma) return 1;
    float safe = get_fp16_normalizer(get_bound(chunk)) * (kScalesToFp16 ? 0.5f : 0x1p113f);
    safe = fminf(safe, __shfl_xor_sync(~0u, safe, 1));
    return fminf(multiplier, fminf(safe, __shfl_xor_sync(~0u, safe, 2)));
  }

  struct SubnormalCodes {
    bfloat162 codes;
    uint32 shifts;  // The exponent shift of each half.
  };

  template <int PairStride>
  static SubnormalCodes decode_subnormal(const Chunk& chunk, int j) {
    // Codes that are paired again at another stride must all have the same bit position.
    constexpr bool kIsShifted = PairStride == Decoder::kPairStride;
    return {
        decode_at_stride<Decoder, PairStride>(
            j,
            [&](int native) { return Decoder::decode_subnormal(chunk.codes, native, kIsShifted); }),
        kIsShifted
            ? uint32(Decoder::get_exponent_shift(j, 0) | Decoder::get_exponent_shift(j, 1) << 16)
            : 0};
  }

  // Three packed FMAs instead of six fp32 instructions. Centered codes leave a small addend, which
  // is the weight of the middle code. Only it is rounded twice.
  template <int PairStride>
  static bfloat162 multiply_split_scale(const Chunk& chunk, int j) {
    bfloat162 codes = decode_at_stride<Decoder, PairStride>(
        j, [&](int native) { return Decoder::decode_bf16(chunk.codes, native).term[0]; });
    if (Decoder::kHasOffsets) codes = bfloat162_add(codes, -Decoder::kMagicBias - Decoder::kCenter);
    const float scale = Decoder::decode_scale(chunk.get_scale(j), chunk.offset);
    const float offset = Decoder::decode_offset(chunk.get_scale(j), chunk.offset);
    const float center = Decoder::kHasMinimums ? fmaf(Decoder::kCenter, scale, offset) : -0.0f;
    // One conversion rounds both the scale's remainder and the addend.
    const bfloat162 high = __float_as_uint(scale) & 0xffff0000;
    const bfloat162 low = split_bf16<1>(scale - __uint_as_float(high), center).term[0];
    const bfloat162 sum =
        bfloat162_fma(codes, broadcast_low(low), broadcast_bf16(__uint_as_float(low)));
    return bfloat162_fma(codes, broadcast_bf16(scale), sum);
  }

  // Register `j` of the chunk, as `half2` or `SplitBf16`.
  template <int PairStride>
  auto dequantize(const Chunk& chunk, int j) const {
    const auto& scale = chunk.get_scale(j);
    const auto broadcast = [](float value) { return to_half2(value, value); };
    if constexpr (kUsesBf16Fma) {
      const auto [codes, shifts] = decode_subnormal<PairStride>(chunk, j);
      bfloat162 scales = bfloat162_scale(Decoder::decode_scale_bf16(scale), multiplier);
      if (shifts) scales = bfloat162_mul(scales, 127 * 0x10001 - shifts << 7);  // 2^-shift
      if constexpr (Decoder::kHasNanCodes) scales = Decoder::has_nan(chunk.codes) ? ~0u : scales;
      if constexpr (!Decoder::kHasOffsets) return SplitBf16<1>{bfloat162_mul(codes, scales)};
      const bfloat162 offsets = bfloat162_mul(Decoder::decode_offset_bf16(chunk.offset),
                                              bfloat162_scale(broadcast_bf16(multiplier), kUnit));
      return SplitBf16<1>{bfloat162_fma(codes, scales, offsets)};
    } else if constexpr (kUsesFp16Mul) {
      const uint32 codes = decode_at_stride<Decoder, PairStride>(
          j, [&](int native) { return Decoder::decode_fp16(chunk.codes, native).term[0]; });
      return half2_mul({codes},
                       broadcast(Decoder::decode_scale(scale, chunk.offset) * multiplier * 256));
    } else if constexpr (kScalesToFp16 && Decoder::kSupportsFp16Fma) {
      // As fp16, a subnormal integer code has unit 2^-24. Multiplying by 2^(15 - shift) gives 2^-9.
      const auto [codes, shifts] = decode_subnormal<PairStride>(chunk, j);
      return half2_fma(half2_mul({codes}, {30 * 0x10001 - shifts << 10}),
                       broadcast(Decoder::decode_scale(scale, chunk.offset) * multiplier * 512),
                       broadcast(Decoder::decode_offset(scale, chunk.offset) * multiplier));
    } else if constexpr (kScalesToFp16) {
      const float2 weights = chunk.template dequantize_fp32<PairStride>(j, multiplier);
      return to_half2(weights.x, weights.y);
    } else if constexpr (Config::kUsesFp16) {
      return Decoder::decode_fp16(chunk.codes, j);
    } else if constexpr (Decoder::kSplitsScales && Config::kSplitTerms == 1) {
      return SplitBf16<1>{multiply_split_scale<PairStride>(chunk, j)};
    } else if constexpr (Decoder::kHasScales) {
      const float2 weights = chunk.template dequantize_fp32<PairStride>(j);
      return split_bf16<Config::kSplitTerms>(weights.x, weights.y);
    } else {
      return Decoder::decode_bf16(chunk.codes, j);
    }
  }
};
