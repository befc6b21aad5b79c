// Unquantized weights.
#pragma once

#include "formats/decoder.cuh"

template <class T>
struct DenseDecoder : GroupScales<1, None> {
  static_assert(is_same_v<T, bfloat16> || is_same_v<T, float16> || is_same_v<T, float32>,
                "T must be bfloat16, float16 or float32");

  static constexpr int kBits = 8 * sizeof(T), kSplitTerms = kSplitTermsOf<T>, kPairStride = 1;
  static constexpr float kMagicBias = 0;

  static SplitBf16<kSplitTerms> decode_bf16(const WordArray<kBits>& chunk, int j) {
    return chunk.template split_elements<T, kSplitTerms>(2 * j, 2 * j + 1);
  }

  static half2 decode_fp16(const WordArray<kBits>& chunk, int j) {
    static_assert(is_same_v<T, float16>, "without scales, only float16 weights fit fp16's range");
    return {chunk.word[j]};
  }
};
