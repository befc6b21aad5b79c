// Scalar functions that all kernels share.

inline int get_tile_count(int row_count) {
  return (row_count + kRowsPerSimdgroup - 1) / kRowsPerSimdgroup;
}

// These propagate a NaN in `a`, unlike min and max.
inline float clamp_max(float a, float bound) { return a > bound ? bound : a; }
inline float clamp_min(float a, float bound) { return a < bound ? bound : a; }

inline float sigmoid(float z) { return 1.0f / (1.0f + precise::exp(-z)); }

inline float inverse_sqrt(float a) { return 1.0f / precise::sqrt(a); }

inline float4 fma4(float a, float4 b, float4 c) {
  for (int i = 0; i < 4; ++i) c[i] = fma(a, b[i], c[i]);
  return c;
}
