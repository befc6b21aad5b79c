// What the MoE kernels share: slot lookup, the activation, the shared expert's gate and the norm.

// The slot of the pair's expert, or -1.
template <int Id, int Slot>
inline int get_slot(const device uchar* ids, const device uchar* slot_map,
                    const constant RoutingShape& routing, int pair) {
  const int id = load_index<Id>(ids, pair, routing.id_count);
  return Slot == kNone || id < 0 ? id : load_index<Slot>(slot_map, id, routing.slot_count);
}

template <int Score>
inline float load_score(const device uchar* scores, long pair) {
  return Score == kNone ? 1.0f : load_float<Score>(scores, pair);
}

// The values of Activation::Kind.
enum : int { kIdentity = -1, kSilu, kGelu, kGeluTanh, kRelu, kRelu2 };

// Metal has no erf. This is Abramowitz and Stegun's 7.1.26, whose error is below 1.5e-7.
inline float normal_cdf(float g) {
  const float z = fabs(g) * 0.70710678f;
  const float t = 1.0f / (1.0f + 0.3275911f * z);
  const float series =
      t * (0.254829592f +
           t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float tail = 0.5f * series * precise::exp(-z * z);
  return g < 0.0f ? tail : 1.0f - tail;
}

template <int Kind>
inline float apply_nonlinearity(float g, float alpha) {
  static_assert(Kind <= kRelu2, "This Activation::Kind has no formula.");
  if (Kind == kSilu) return g * sigmoid(alpha * g);
  if (Kind == kGelu) return g * normal_cdf(g);
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  if (Kind == kGeluTanh) return g * sigmoid(1.5957691216f * (g + 0.044715f * g * g * g));
  if (Kind == kRelu) return clamp_min(g, 0.0f);
  if (Kind == kRelu2) return clamp_min(g, 0.0f) * clamp_min(g, 0.0f);
  return g;
}

template <int Kind, int Gated>
inline float activate(float gate, float up, const constant ActivationParameters& parameters) {
  const float limit = parameters.limit;
  const float a = apply_nonlinearity<Kind>(clamp_max(Gated ? gate : up, limit), parameters.alpha);
  return Gated ? a * (clamp_min(clamp_max(up, limit), -limit) + parameters.up_offset) : a;
}

// The dot product of a[a_first:][:width] and b[b_first:][:width], in every lane of a simdgroup.
template <int A, int B>
inline float compute_dot(const device uchar* a, long a_first, const device uchar* b, long b_first,
                         int width, uint lane) {
  float sum = 0.0f;
  for (int column = 4 * int(lane); column < width; column += 4 * kSimdWidth) {
    const float4 left = load_float4<A>(a, a_first + column, width - column);
    const float4 right = load_float4<B>(b, b_first + column, width - column);
    for (int i = 0; i < 4; ++i) sum = fma(left[i], right[i], sum);
  }
  return simd_sum(sum);
}

// Writes rms_norm(x[x_row], weight) to out[out_row]. Each simdgroup sums all the squares, so the
// result does not depend on the threadgroup size.
template <int X, int Weight>
inline void write_rms_norm(const device uchar* x, long x_row, const device uchar* weight,
                           device uchar* out, long out_row, int width, float eps,
                           uint simdgroup_count, uint simd_index, uint lane) {
  const float sum_squares = compute_dot<X, X>(x, x_row * width, x, x_row * width, width, lane);
  const float factor = inverse_sqrt(sum_squares / float(width) + eps);
  for (int column = 4 * int(simd_index * kSimdWidth + lane); column < width;
       column += 4 * int(simdgroup_count * kSimdWidth)) {
    float4 values = load_float4<X>(x, x_row * width + column, width - column) * factor;
    if (Weight != kNone) values *= load_float4<Weight>(weight, column, width - column);
    store_float4<X>(out, out_row * width + column, width - column, values);
  }
}

// A matmul's output, whose scales and bias are still to be applied. M provides their types:
// kValues, kRowScale, kGlobalScale and kBias.
struct MatmulOutput {
  const device uchar* values;
  const device uchar* row_scales;
  const device uchar* global_scale;
  const device uchar* bias;
};

template <typename M>
inline float4 load_matmul_output(MatmulOutput output, long row, long slot, int width, int column) {
  const float4 values =
      load_float4<M::kValues>(output.values, row * width + column, width - column);
  float scale = load_score<M::kRowScale>(output.row_scales, row);
  scale *= load_global_scale<M::kGlobalScale>(output.global_scale, slot);
  if (M::kBias == kNone) return values * scale;
  return fma4(scale, values,
              load_float4<M::kBias>(output.bias, slot * width + column, width - column));
}
