// Top-k expert selection for one token, by one simdgroup. Lane e % 32 handles expert e. Config
// provides kLogits and kRouteBias.

enum : int { kSoftmax, kSigmoid, kSqrtSoftplus };

// Maps NaN and -infinity to -FLT_MAX, which still ranks above excluded and selected experts.
inline float sanitize_key(float key) { return key > -FLT_MAX ? key : -FLT_MAX; }

// With e = e^-|z|, softplus is max(z, 0) + e * ratio, where ratio = ln(1 + e) / e comes from the
// series of 2 atanh(e / (2 + e)). Taking the root of e first keeps it from underflowing.
inline float sqrt_softplus(float z) {
  const float root = precise::exp(-0.5f * fabs(z));
  const float e = root * root;
  const float s = e / (2.0f + e);
  float series = 0.0f;
  for (int odd = 15; odd > 0; odd -= 2) series = series * s * s + 1.0f / float(odd);
  const float ratio = 2.0f * series / (2.0f + e);
  return z > 0.0f ? precise::sqrt(z + e * ratio) : root * precise::sqrt(ratio);
}

struct LogitRow {
  const device uchar* logits;
  long first;
  int scoring;
  float max_logit, exp_sum;  // For softmax.
};

inline float load_logit(LogitRow row, int expert) {
  return load_float<Config::kLogits>(row.logits, row.first + expert);
}

inline float compute_score(LogitRow row, int expert) {
  const float z = load_logit(row, expert);
  if (row.scoring == kSoftmax) return precise::exp(z - row.max_logit) / row.exp_sum;
  return row.scoring == kSigmoid ? sigmoid(z) : sqrt_softplus(z);
}

inline LogitRow make_logit_row(const device uchar* logits, long token,
                               const constant RouteParameters& p, bool needs_scores, int lane) {
  LogitRow row = {logits, token * p.expert_count, p.scoring, -INFINITY, 1.0f};
  if (p.scoring != kSoftmax || !needs_scores) return row;
  for (int e = lane; e < p.expert_count; e += kSimdWidth) {
    row.max_logit = clamp_min(row.max_logit, load_logit(row, e));
  }
  row.max_logit = simd_max(row.max_logit);
  float exp_sum = 0.0f;
  for (int e = lane; e < p.expert_count; e += kSimdWidth) exp_sum += compute_score(row, e);
  row.exp_sum = simd_sum(exp_sum);
  return row;
}

// Lane g % 32 handles group g, so barriers separate this from the accesses by expert.
inline void exclude_groups(threadgroup float* keys, threadgroup float* group_scores,
                           const constant RouteParameters& p, int lane) {
  const int group_size = p.expert_count / p.groups;
  simdgroup_barrier(mem_flags::mem_threadgroup);
  for (int g = lane; g < p.groups; g += kSimdWidth) {
    float first = -FLT_MAX;
    float second = -FLT_MAX;
    for (int e = g * group_size; e < (g + 1) * group_size; ++e) {
      second = clamp_min(second, clamp_max(first, keys[e]));
      first = clamp_min(first, keys[e]);
    }
    group_scores[g] = sanitize_key(p.sums_top_two ? first + second : first);
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
  for (int g = lane; g < p.groups; g += kSimdWidth) {
    int rank = 0;
    for (int other = 0; other < p.groups; ++other) {
      if (group_scores[other] > group_scores[g] ||
          (group_scores[other] == group_scores[g] && other < g))
        ++rank;
    }
    if (rank < p.top_groups) continue;
    for (int e = g * group_size; e < (g + 1) * group_size; ++e) keys[e] = -INFINITY;
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
}

// Returns the best remaining expert in every lane, and excludes it. Ties go to the lowest id.
inline int pop_best_expert(threadgroup float* keys, int expert_count, int lane) {
  float max_key = -INFINITY;
  int id = expert_count;
  for (int e = lane; e < expert_count; e += kSimdWidth) {
    if (keys[e] <= max_key) continue;
    max_key = keys[e];
    id = e;
  }
  const bool has_max_key = max_key == simd_max(max_key);
  const int best_id = -int(simd_max(-float(has_max_key ? id : expert_count)));
  if (best_id % kSimdWidth == lane) keys[best_id] = -INFINITY;
  return best_id;
}

inline void compute_keys(LogitRow row, const device uchar* bias, const constant RouteParameters& p,
                         threadgroup float* keys, threadgroup float* group_scores, int lane) {
  for (int e = lane; e < p.expert_count; e += kSimdWidth) {
    float key = p.ranks_logits ? load_logit(row, e) : compute_score(row, e);
    if (Config::kRouteBias != kNone) key += load_float<Config::kRouteBias>(bias, e);
    keys[e] = sanitize_key(key);
  }
  if (p.top_groups < p.groups) exclude_groups(keys, group_scores, p, lane);
}

// Writes the token's top_k ids and scores. Each lane reads back only the ids that it wrote.
inline void write_routing(LogitRow row, const constant RouteParameters& p, threadgroup float* keys,
                          device int* ids, device float* scores, int lane) {
  for (int s = 0; s < p.top_k; ++s) {
    const int id = pop_best_expert(keys, p.expert_count, lane);
    if (s % kSimdWidth == lane) ids[s] = id;
  }
  float sum = 0.0f;
  for (int s = lane; s < p.top_k; s += kSimdWidth) sum += compute_score(row, ids[s]);
  const float divisor = p.normalizes ? simd_sum(sum) + p.sum_epsilon : 1.0f;
  for (int s = lane; s < p.top_k; s += kSimdWidth) {
    scores[s] = compute_score(row, ids[s]) / divisor * p.scale;
  }
}
