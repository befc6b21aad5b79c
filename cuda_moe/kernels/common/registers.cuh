// Vectorized loads into registers, for rows of any length. Values keep their storage format.
#pragma once

#include "common/shared_exponent.cuh"
#include "ptx/memory.cuh"

template <int Count>
struct WordArray {
  uint32 word[Count];

  template <class T>
  float get_element(int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(word[i]);
    } else if constexpr (is_same_v<T, SharedExponentHalf4::Element>) {
      return SharedExponentHalf4::unpack(word + i / 4 * 2, i % 4);
    } else {
      return to_float(T{uint16(word[i / 2] >> i % 2 * 16)});
    }
  }

  // Packs two 16-bit elements into one register, without conversion.
  uint32 pack_elements(int first, int second) const {
    const uint32 selector = (first % 2 ? 0x32 : 0x10) | (second % 2 ? 0x7600 : 0x5400);
    return __byte_perm(word[first / 2], word[second / 2], selector);
  }

  template <class T, int Terms>
  SplitBf16<Terms> split_elements(int first, int second) const {
    if constexpr (is_same_v<T, bfloat16> && Terms == 1) {
      return {pack_elements(first, second)};
    } else {
      return split_bf16<Terms>(get_element<T>(first), get_element<T>(second));
    }
  }
};

// The host guarantees that a row of `bytes` bytes has this alignment.
constexpr int get_alignment(int bytes) { return const_min(16, bytes & -bytes); }

// Loads `Bytes` from `address`, which is a multiple of `Bytes` into a row. Accesses for which
// `predicate(byte_offset)` is false give zeros.
template <int Bytes, int RowBytes, CacheHint Hint, class Predicate>
inline WordArray<Bytes / 4> load_predicated(const char* address, Predicate predicate) {
  constexpr int kAccessBytes = const_min(get_alignment(Bytes), get_alignment(RowBytes));
  // Accesses that share a sector with another must stay in L1.
  constexpr CacheHint kHint =
      kAccessBytes == Bytes || Hint == CacheHint::shared_memory ? Hint : CacheHint::none;
  WordArray<Bytes / 4> result = {};
#pragma unroll
  for (int byte = 0; byte < Bytes; byte += kAccessBytes) {
    if (!predicate(byte)) continue;
    if (byte % 4 == 0) {
      load_global<kAccessBytes, kHint>(result.word + byte / 4, address + byte);
    } else {
      uint32 upper[4];
      load_global<kAccessBytes>(upper, address + byte);
      result.word[byte / 4] |= upper[0] << 16;
    }
  }
  return result;
}

// `load_predicated` at byte `offset` of `row`, which also gives zeros past the end of the row.
template <int Bytes, int RowBytes, CacheHint Hint = CacheHint::none, class Predicate>
inline WordArray<Bytes / 4> load_from_row(const void* row, int offset, Predicate predicate) {
  return load_predicated<Bytes, RowBytes, Hint>(
      static_cast<const char*>(row) + offset, [=](int byte) {
        return offset + (RowBytes % Bytes ? byte : 0) < RowBytes && predicate(byte);
      });
}

// One scalar, unconverted and in its own register, so that no instruction stalls on the load before
// the value is used.
template <class T>
struct RawScalar {
  static_assert(sizeof(T) <= sizeof(uint32));

  uint32 bits;

  template <CacheHint Hint = CacheHint::none>
  void load(const char* row, int index) {
    if constexpr (is_present_v<T>) load_global<sizeof(T), Hint>(&bits, row + index * sizeof(T));
  }

  float value_or(float fallback) const {
    if constexpr (is_present_v<T>) return to_float(reinterpret_cast<const T&>(bits));
    return fallback;
  }

  // The value must be exactly representable in bf16.
  bfloat162 to_bfloat162() const {
    return is_same_v<T, bfloat16> ? broadcast_low(bits) : broadcast_bf16(value_or(0));
  }
};
