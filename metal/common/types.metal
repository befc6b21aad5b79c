// Loads and stores of every scalar type. Buffers are bound as bytes, with the type as a template
// argument.

enum : int {
  kNone,
  kBFloat16,
  kFloat16,
  kFloat32,

  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
};

inline int get_float_size(int type) { return type == kFloat32 ? 4 : 2; }

// Register moves, where a shift would run at a quarter of the rate.
inline float from_bfloat16(ushort bits) {
  ushort2 halves = 0;
  halves[1] = bits;
  return as_type<float>(halves);
}

inline ushort to_bfloat16(float value) {
  const uint bits = as_type<uint>(value);
  return ushort(isnan(value) ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
}

template <int Type>
inline float load_float(const device uchar* data, long index) {
  if (Type == kBFloat16) return from_bfloat16(((const device ushort*)data)[index]);
  if (Type == kFloat16) return float(((const device half*)data)[index]);
  return ((const device float*)data)[index];
}

// Loads min(count, 4) elements at `index`, zero-padded. Packed vectors need only element alignment.
template <int Type>
inline float4 load_float4(const device uchar* data, long index, int count) {
  float4 values = 0.0f;
  if (count < 4) {
    for (int i = 0; i < 3; ++i) values[i] = i < count ? load_float<Type>(data, index + i) : 0.0f;
  } else if (Type == kBFloat16) {
    const ushort4 bits = *(const device packed_ushort4*)(data + 2 * index);
    for (int i = 0; i < 4; ++i) values[i] = from_bfloat16(bits[i]);
  } else if (Type == kFloat16) {
    const half4 halves = *(const device packed_half4*)(data + 2 * index);
    for (int i = 0; i < 4; ++i) values[i] = float(halves[i]);
  } else {
    values = *(const device packed_float4*)(data + 4 * index);
  }
  return values;
}

template <int Type, int Count>
inline void load_floats(const device uchar* data, thread float* values) {
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    const float4 loaded = load_float4<Type>(data, i, Count - i);
    for (int j = 0; j < 4 && j < Count; ++j) values[i + j] = loaded[j];
  }
}

template <int Type>
inline void store_float(device uchar* data, long index, float value) {
  if (Type == kBFloat16) {
    ((device ushort*)data)[index] = to_bfloat16(value);
  } else if (Type == kFloat16) {
    ((device half*)data)[index] = half(value);
  } else {
    ((device float*)data)[index] = value;
  }
}

// Stores min(count, 4) elements at `index`.
template <int Type>
inline void store_float4(device uchar* data, long index, int count, float4 values) {
  if (count < 4) {
    // A constant trip count: indexing a vector at run time would move it to memory.
    for (int i = 0; i < 3; ++i) {
      if (i < count) store_float<Type>(data, index + i, values[i]);
    }
  } else if (Type == kBFloat16) {
    ushort4 bits;
    for (int i = 0; i < 4; ++i) bits[i] = to_bfloat16(values[i]);
    *(device packed_ushort4*)(data + 2 * index) = bits;
  } else if (Type == kFloat16) {
    half4 halves;
    for (int i = 0; i < 4; ++i) halves[i] = half(values[i]);
    *(device packed_half4*)(data + 2 * index) = halves;
  } else {
    *(device packed_float4*)(data + 4 * index) = values;
  }
}

// Rounds `value` to the precision of Type.
template <int Type>
inline float round_to_type(float value) {
  if (Type == kBFloat16) return from_bfloat16(to_bfloat16(value));
  return Type == kFloat16 ? float(half(value)) : value;
}

template <int Type>
inline long load_integer(const device uchar* data, long index) {
  if (Type == kInt8) return ((const device int8_t*)data)[index];
  if (Type == kUint8) return data[index];
  if (Type == kInt16) return ((const device short*)data)[index];
  if (Type == kUint16) return ((const device ushort*)data)[index];
  if (Type == kInt32) return ((const device int*)data)[index];
  if (Type == kUint32) return ((const device uint*)data)[index];
  return ((const device long*)data)[index];
}

// The integer at `index` if it is in [0, count), otherwise -1. It is compared in 64 bits, since
// narrowing first could wrap an invalid id into range.
template <int Type>
inline int load_index(const device uchar* data, long index, long count) {
  const long value = load_integer<Type>(data, index);
  return value >= 0 && value < count ? int(value & 0x7fffffff) : -1;
}
