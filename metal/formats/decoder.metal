// A decoder is an empty struct, with functions overloaded on it. A lane decodes one chunk of a row
// at a time, and weight i of the chunk is
//
//   (codes[i] * get_input_scale(i) * group.scale + group.offset) * get_output_scale()
//
//   Code              half, or float where half cannot hold the codes.
//   kChunkSize        16 for quantized formats. It divides the column count and the group size.
//   kHasOffsets       Whether the GEMV adds group.offset.
//   decode_chunk      Writes the chunk's codes, and returns their group. It has no default.
//   get_input_scale   A constant. The GEMV applies it to x[i], once for all the rows of a tile.
//   get_output_scale  One factor per matrix, applied after accumulation.
//
// On Apple GPUs, shifts and conversions from integers run at a quarter of the rate, whereas a
// float32 FMA reads a half for free. So decoders build halves with masks, two at a time.

// The chunk's first code, and the elements of the scales and offsets that cover it.
struct Chunk {
  const device uchar* weight;
  const device uchar* scales;
  const device uchar* offsets;
};

struct GroupScale {
  float scale, offset;
};

template <typename Decoder>
inline float get_input_scale(Decoder, int) {
  return 1.0f;
}

template <typename Decoder>
inline float get_output_scale(Decoder, const device uchar* global_scale) {
  return 1.0f;
}

// An integer below 2^11, read as a half, is that integer times 2^-24 (a subnormal, below 2^10). So
// an unsigned code only has to be masked, within the low 11 bits of a 16-bit window. This returns
// the bit position of code i in its window. Windows start at a byte, to share their shifts.
inline int get_code_position(int bits, int i) {
  return i * bits % 8 + bits <= 11 ? i * bits % 8 : i * bits % 4;
}

// The input scale that leaves unpack_codes' results at 2^-24 times the codes.
inline float get_code_scale(int bits, int i) {
  return 1.0f / float(1 << get_code_position(bits, i));
}

// Writes 16 unsigned codes. Code i is codes[i] * get_code_scale(Bits, i) * 2^24.
template <int Bits>
inline void unpack_codes(const device uchar* data, thread half* codes) {
  ushort halves[Bits];  // With an odd Bits, a chunk is aligned to only two bytes.
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (i < Bits) halves[i] = ((const device ushort*)data)[i];
    const int position = get_code_position(Bits, i);
    const int start = i * Bits - position;
    ushort window = ushort(halves[start / 16] >> start % 16);
    if (start % 16 + position + Bits > 16)
      window |= ushort(halves[start / 16 + 1] << (16 - start % 16));
    codes[i] = as_type<half>(ushort(window & ((1 << Bits) - 1) << position));
  }
}
