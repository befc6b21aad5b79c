// A non-owning view of a framework's tensor, and scalar loads that assume no alignment.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>

#include "cpu/half.h"
#include "cpu/kernels.h"

namespace moe_core::cpu {

// The accessors have NumPy's names, so that operations.h accepts this and mlx::core::array alike.
struct TensorView {
  char* data;
  ScalarType type;
  std::span<const int> dims;
  std::span<const int64_t> strides;  // In elements.

  int ndim() const { return dims.size(); }
  int shape(int axis) const { return dims[axis < 0 ? axis + ndim() : axis]; }
  size_t itemsize() const { return get_byte_size(type); }
  size_t nbytes() const { return size() * itemsize(); }

  size_t size() const {
    size_t count = 1;
    for (int dim : dims) count *= dim;
    return count;
  }

  template <class T>
  T* data_as() const {
    return reinterpret_cast<T*>(data);
  }
};

inline FloatPointer get_float_pointer(const TensorView& tensor, size_t offset) {
  return FloatPointer{tensor.data, tensor.type} + offset;
}

inline FloatPointer get_float_pointer(const float* data) {
  return {reinterpret_cast<const char*>(data)};
}

template <class T>
T load_element(const TensorView& tensor, size_t offset) {
  T value;
  std::memcpy(&value, tensor.data + offset * sizeof(T), sizeof(T));
  return value;
}

inline float load_float(const TensorView& tensor, size_t offset) {
  if (tensor.type == ScalarType::Float32) return load_element<float>(tensor, offset);
  const uint16_t bits = load_element<uint16_t>(tensor, offset);
  if (tensor.type == ScalarType::Float16) return convert_half_to_float(bits);
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// Loads in the tensor's own type: narrowing first could wrap an invalid id into range.
inline int64_t load_integer(const TensorView& tensor, size_t offset) {
  switch (tensor.type) {
    case ScalarType::Int8:
      return load_element<int8_t>(tensor, offset);
    case ScalarType::Uint8:
      return load_element<uint8_t>(tensor, offset);
    case ScalarType::Int16:
      return load_element<int16_t>(tensor, offset);
    case ScalarType::Uint16:
      return load_element<uint16_t>(tensor, offset);
    case ScalarType::Int32:
      return load_element<int32_t>(tensor, offset);
    case ScalarType::Uint32:
      return load_element<uint32_t>(tensor, offset);
    default:
      return load_element<int64_t>(tensor, offset);
  }
}

// Every supported processor is little-endian.
inline void store_integer(const TensorView& tensor, size_t offset, int64_t value) {
  std::memcpy(tensor.data + offset * tensor.itemsize(), &value, tensor.itemsize());
}

// The integer at `offset` if it is in [0, count), otherwise -1.
inline int load_index(const TensorView& tensor, size_t offset, int count) {
  const int64_t value = load_integer(tensor, offset);
  return value >= 0 && value < count ? value : -1;
}

}  // namespace moe_core::cpu
