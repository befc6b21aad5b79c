// Vectorized loads and stores of activations.
#pragma once

#include "common/registers.cuh"

// The vector length of elementwise kernels: 16 bytes of a 16-bit dtype.
constexpr int kElementsPerThread = 8;

// `Count` consecutive elements of a row of `Width`, unconverted. Out-of-bounds elements are zero.
template <class T, int Count, int Width>
struct RowVector {
  static constexpr int kBytes = Count * sizeof(T), kRowBytes = Width * sizeof(T);

  WordArray<kBytes / 4> words;

  static bool is_in_bounds(int column, int byte) {
    return column + (Width % Count ? byte / int(sizeof(T)) : 0) < Width;
  }

  template <CacheHint Hint = CacheHint::none>
  void load(const T* row, int column, bool predicate = true) {
    if constexpr (is_present_v<T>) {
      words = load_predicated<kBytes, kRowBytes, Hint>(
          reinterpret_cast<const char*>(row + column),
          [=](int byte) { return predicate && is_in_bounds(column, byte); });
    }
  }

  // An absent operand reads as -0.0, the bitwise identity of addition.
  float operator[](int i) const {
    if constexpr (is_present_v<T>) return words.template get_element<T>(i);
    return -0.0f;
  }

  // Forces the compiler to convert the elements again at their next use, rather than keep twice as
  // many registers live. blockIdx.y is always zero, which the compiler cannot know.
  void force_rematerialization() {
#pragma unroll
    for (uint32& word : words.word) word |= blockIdx.y;
  }

  void pack(const float (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) {
      if constexpr (is_same_v<T, bfloat16>) {
        words.word[i] = split_bf16<1>(values[2 * i], values[2 * i + 1]).term[0];
      } else if constexpr (is_same_v<T, float16>) {
        words.word[i] =
            from_float<T>(values[2 * i]).bits | uint32(from_float<T>(values[2 * i + 1]).bits) << 16;
      } else if constexpr (is_same_v<T, SharedExponentHalf4::Element>) {
        static_assert(Count % 4 == 0 && Width % 4 == 0);
        if (i % 2 == 0) SharedExponentHalf4::pack(values + 2 * i, words.word + i);
      } else {
        words.word[i] = __float_as_uint(values[i]);
      }
    }
  }

  template <bool EvictLast = false>
  void store(T* row, int column) const {
    constexpr int kAccessBytes = const_min(kBytes, get_alignment(kRowBytes));
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += kAccessBytes) {
      if (!is_in_bounds(column, byte)) return;
      const uint32 upper = words.word[byte / 4] >> 16;
      store_global<kAccessBytes, EvictLast>(reinterpret_cast<char*>(row + column) + byte,
                                            byte % 4 ? &upper : words.word + byte / 4);
    }
  }
};

template <int Count, int Width, CacheHint Hint = CacheHint::none, class T>
inline auto load_vector(const T* rows, int64 row, int column, bool predicate = true) {
  RowVector<T, Count, Width> vector;
  vector.template load<Hint>(rows + row * Width, column, predicate);
  return vector;
}

template <int Width, bool EvictLast = false, class T, int Count>
inline void store_vector(T* rows, int64 row, int column, const float (&values)[Count]) {
  RowVector<T, Count, Width> vector;
  vector.pack(values);
  vector.template store<EvictLast>(rows + row * Width, column);
}
