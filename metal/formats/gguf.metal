// GGUF's K-quants, IQ4 and Q4_0. moe_core/formats/gguf.py defines their scales.

// Factors is the type of the chunk's offsets, which hold fp16 factors: kNone with float scales,
// kInt16 for the scale's factor, and kInt32 for the minimum's too.
template <int Bits, int IsIq4, int Scale, int Factors>
struct GgufDecoder {
  typedef half Code;
  enum : int { kChunkSize = 16, kHasOffsets = !IsIq4 };
};

template <int Bits, int IsIq4, int Scale, int Factors>
inline float get_input_scale(GgufDecoder<Bits, IsIq4, Scale, Factors>, int i) {
  return IsIq4 ? 1.0f : get_code_scale(Bits, i);
}

constant float kIq4Values[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};

template <int Bits, int IsIq4, int Scale, int Factors>
inline GroupScale decode_chunk(GgufDecoder<Bits, IsIq4, Scale, Factors>, Chunk chunk,
                               thread half* codes) {
  if (IsIq4) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      codes[i] = half(kIq4Values[((const device uint*)chunk.weight)[i / 8] >> i % 8 * 4 & 15u]);
    }
  } else {
    unpack_codes<Bits>(chunk.weight, codes);
  }
  const float code_unit = IsIq4 ? 1.0f : 16777216.0f;
  if (Factors == kInt32) {
    const int scale = Scale == kInt8 ? chunk.scales[0] & 15 : chunk.scales[0];
    const int minimum = Scale == kInt8 ? chunk.scales[0] >> 4 : chunk.scales[1];
    return {float(scale) * load_float<kFloat16>(chunk.offsets, 0) * code_unit,
            -float(minimum) * load_float<kFloat16>(chunk.offsets, 1)};
  }
  float scale = load_float<(IsIq4 || Factors != kNone ? kFloat16 : Scale)>(
      Factors == kNone ? chunk.scales : chunk.offsets, 0);
  if (Factors != kNone) scale *= float((chunk.scales[0] ^ 128) - 128);
  return {scale * code_unit, IsIq4 ? 0.0f : -scale * float(1 << (Bits - 1))};
}
