// weight = code * scale + offset

template <int Bits, int Scale, int Offset>
struct AffineDecoder {
  typedef half Code;
  enum : int { kChunkSize = 16, kHasOffsets = 1 };
};

template <int Bits, int Scale, int Offset>
inline float get_input_scale(AffineDecoder<Bits, Scale, Offset>, int i) {
  return get_code_scale(Bits, i);
}

template <int Bits, int Scale, int Offset>
inline GroupScale decode_chunk(AffineDecoder<Bits, Scale, Offset>, Chunk chunk,
                               thread half* codes) {
  unpack_codes<Bits>(chunk.weight, codes);
  return {load_float<Scale>(chunk.scales, 0) * 16777216.0f, load_float<Offset>(chunk.offsets, 0)};
}
