// Scalar access to optional and strided arrays.
#pragma once

#include "common/types.cuh"

// The compiler cannot reorder or fuse these additions.
template <int Count>
inline float sum_in_order(const float (&values)[Count]) {
  float sum = values[0];
#pragma unroll
  for (int i = 1; i < Count; ++i) sum = __fadd_rn(sum, values[i]);
  return sum;
}

template <class T>
inline float load_optional(const T* array, int64 index, float fallback) {
  if constexpr (is_present_v<T>) return to_float(array[index]);
  return fallback;
}

template <class T, int Rank>
struct Strided {
  T* data;
  int64 strides[Rank];  // In elements.

  template <class... Index>
  T& operator()(Index... index) const {
    static_assert(sizeof...(index) == Rank);
    int64 offset = 0;
    int axis = 0;
    ((offset += index * strides[axis++]), ...);
    return data[offset];
  }
};
