// FP4 and FP8 codes with one scale per group: mxfp4, mxfp8, fp8 and nvfp4. A code's fields move to
// a half's bit positions, which divides it by a power of two, subnormals included.

inline void store_pair(half2 pair, thread half* codes, int distance) {
  codes[0] = pair[0];
  codes[distance] = pair[1];
}

// Returns the e4m3 codes in bytes 1 and 3, times 2^-8. Incrementing the magnitude carries into bit
// 14 only for NaN, which completes a half's NaN exponent.
inline half2 decode_e4m3_pair(uint word) {
  const uint magnitudes = word >> 1 & 0x3f803f80u;
  const uint unsigned_pair = magnitudes | ((magnitudes + 0x00800080u) & 0x40004000u);
  const ushort2 sign = 0x8000;
  return as_type<half2>((as_type<ushort2>(word) & sign) | as_type<ushort2>(unsigned_pair));
}

// Writes 16 e4m3 codes, times 2^-8.
inline void unpack_e4m3(const device uchar* data, thread half* codes) {
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    const uint word = ((const device uint*)data)[i / 4];
    store_pair(decode_e4m3_pair(word << 8), codes + i, 2);
    store_pair(decode_e4m3_pair(word), codes + i + 1, 2);
  }
}

// Takes the e2m1 codes in the high nibbles of `word`, and writes them to every second element. All
// four first become the high bytes of their halves.
inline void store_e2m1_codes(uint word, thread half* codes) {
  const uint bytes = (word & 0x80808080u) | (word >> 3 & 0x0e0e0e0eu);
  const ushort2 mask = 0xff00;
  store_pair(as_type<half2>(as_type<ushort2>(bytes << 8) & mask), codes, 4);
  store_pair(as_type<half2>(as_type<ushort2>(bytes) & mask), codes + 2, 4);
}

// Writes 16 e2m1 codes, times 2^-14.
inline void unpack_e2m1(const device uchar* data, thread half* codes) {
#pragma unroll
  for (int i = 0; i < 16; i += 8) {
    const uint word = ((const device uint*)data)[i / 8];
    store_e2m1_codes(word << 4, codes + i);
    store_e2m1_codes(word, codes + i + 1);
  }
}

// An e8m0 is fp32's exponent field. The FMA turns 255 from infinity into NaN. 0 stands for 2^-127,
// a subnormal that the GPU flushes to zero in any case.
inline float decode_e8m0(uint code) {
  const float scale = as_type<float>(code << 23);
  return fma(scale, 0.0f, scale);
}

template <int Bits>
struct MicroscalingDecoder {
  typedef half Code;
  enum : int { kChunkSize = 16, kHasOffsets = 0 };
};

template <int Bits>
inline GroupScale decode_chunk(MicroscalingDecoder<Bits>, Chunk chunk, thread half* codes) {
  if (Bits == 4) unpack_e2m1(chunk.weight, codes);
  if (Bits == 8) unpack_e4m3(chunk.weight, codes);
  return {decode_e8m0(chunk.scales[0]), 0.0f};
}

template <int Bits>
inline float get_output_scale(MicroscalingDecoder<Bits>, const device uchar*) {
  return Bits == 4 ? 16384.0f : 256.0f;
}

template <int Scale>
struct Fp8Decoder {
  typedef half Code;
  enum : int { kChunkSize = 16, kHasOffsets = 0 };
};

template <int Scale>
inline GroupScale decode_chunk(Fp8Decoder<Scale>, Chunk chunk, thread half* codes) {
  unpack_e4m3(chunk.weight, codes);
  return {load_float<Scale>(chunk.scales, 0) * 256.0f, 0.0f};
}

// nvfp4's global scale is the matrix's largest magnitude: the largest e2m1 times the largest e4m3.
template <int Type>
inline float load_global_scale(const device uchar* data, long index) {
  return Type == kNone ? 1.0f : load_float<Type>(data, index) / (6.0f * 448.0f);
}

template <int GlobalScale>
struct Nvfp4Decoder {
  typedef half Code;
  enum : int { kChunkSize = 16, kHasOffsets = 0 };
};

template <int GlobalScale>
inline GroupScale decode_chunk(Nvfp4Decoder<GlobalScale>, Chunk chunk, thread half* codes) {
  unpack_e2m1(chunk.weight, codes);
  return {float(decode_e4m3_pair(uint(chunk.scales[0]) << 8)[0]), 0.0f};
}

template <int GlobalScale>
inline float get_output_scale(Nvfp4Decoder<GlobalScale>, const device uchar* global_scale) {
  return load_global_scale<GlobalScale>(global_scale, 0) * (16384.0f * 256.0f);
}
