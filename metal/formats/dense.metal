// Unquantized weights. The host chooses a ChunkSize that divides the column count.

template <int Type, int ChunkSize>
struct DenseDecoder {
  typedef float Code;
  enum : int { kChunkSize = ChunkSize, kHasOffsets = 0 };
};

template <int Type, int ChunkSize>
inline GroupScale decode_chunk(DenseDecoder<Type, ChunkSize>, Chunk chunk, thread float* codes) {
  load_floats<Type, ChunkSize>(chunk.weight, codes);
  return {1.0f, 0.0f};
}
