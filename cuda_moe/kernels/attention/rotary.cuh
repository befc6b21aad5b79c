// The RMSNorm and rotary embedding of heads of q and k, and the kernels that apply them to prompts.
#pragma once

#include "attention/problem.cuh"
#include "common/registers.cuh"
#include "common/warp.cuh"
#include "ptx/sync.cuh"

// One lane's part of a head, which `Config::kLanesPerHead` adjacent lanes share. A unit is two
// vectors that hold both elements of each of their rotary pairs, so rotation needs no shuffle.
template <class Config, class T>
struct HeadSlice {
  static constexpr int kLanes = Config::kLanesPerHead, kLength = Config::kVectorLength;
  static constexpr int kUnits = ceil_div(Config::kHeadSize, 2 * kLength * kLanes);
  static constexpr int kCount = 2 * kLength * kUnits;
  using Values = float[kCount];

  // Unconverted, so that no instruction stalls on a load before the values are used.
  WordArray<ceil_div(kLength * sizeof(T), 4)> vectors[2 * kUnits];

  static int get_first_pair(int unit) { return (unit * kLanes + threadIdx.x % kLanes) * kLength; }

  static int get_column(int vector) {
    const int pair = get_first_pair(vector / 2);
    const bool is_split = !Config::kInterleaved && pair < Config::kPairs;
    return is_split ? pair + vector % 2 * Config::kPairs : 2 * pair + vector % 2 * kLength;
  }

  void load(const T* head) {
#pragma unroll
    for (int i = 0; i < 2 * kUnits; ++i) {
      vectors[i] = {};
      if (get_column(i) >= Config::kHeadSize) continue;
      load_global<kLength * sizeof(T)>(vectors[i].word,
                                       reinterpret_cast<const char*>(head + get_column(i)));
    }
  }

  float operator[](int i) const {
    return vectors[i / kLength].template get_element<T>(i % kLength);
  }

  float sum_squares(float sum = 0) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum = fmaf((*this)[i], (*this)[i], sum);
    return sum;
  }

  struct Rounded {
    Vector<T, kLength> vectors[2 * kUnits];

    template <class GetAddress>
    void store(GetAddress get_address) const {
#pragma unroll
      for (int i = 0; i < 2 * kUnits; ++i) {
        if (get_column(i) >= Config::kHeadSize) continue;
        *reinterpret_cast<Vector<T, kLength>*>(get_address(get_column(i))) = vectors[i];
      }
    }
  };
};

// The cosines and sines of a lane's pairs at one position.
template <class Config>
struct Rotation {
  using Slice = HeadSlice<Config, typename Config::T>;
  static constexpr int kLength = Slice::kLength, kUnits = Slice::kUnits;

  Vector<float, kLength> frequencies[kUnits];
  float cosines[kUnits][kLength], sines[kUnits][kLength];

  static bool is_rotated(int unit) { return Slice::get_first_pair(unit) < Config::kPairs; }

  void load(const float* source) {
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      frequencies[u] = {};
      if (!is_rotated(u)) continue;
      frequencies[u] =
          *reinterpret_cast<const Vector<float, kLength>*>(source + Slice::get_first_pair(u));
    }
  }

  // An fp32 angle would be off by 0.002 at position 32,768. So its rounding error is kept, and
  // whole turns are subtracted with 2 pi in two terms (Cody-Waite reduction).
  template <class Position>
  void set_position(Position position, float scale) {
    const float high = position, low = position - Position(high);
#pragma unroll
    for (int i = 0; i < kUnits * kLength; ++i) {
      const float frequency = frequencies[i / kLength].elements[i % kLength];
      const float angle = __fmul_rn(high, frequency), turns = rintf(angle * 0.159154943f);
      const float error = fmaf(low, frequency, fmaf(high, frequency, -angle));
      const float reduced = fmaf(turns, -6.28318548f, angle) + fmaf(turns, 1.74845553e-7f, error);
      cosines[i / kLength][i % kLength] = compute_here(__cosf(reduced) * scale);
      sines[i / kLength][i % kLength] = compute_here(__sinf(reduced) * scale);
    }
  }

  void apply(typename Slice::Values& values) const {
#pragma unroll
    for (int i = 0; i < kUnits * kLength; ++i) {
      const int u = i / kLength, j = i % kLength;
      if (!is_rotated(u)) continue;
      const int first = 2 * u * kLength + (Config::kInterleaved ? 2 * j : j);
      const int second = first + (Config::kInterleaved ? 1 : kLength);
      const float x = values[first], y = values[second];
      values[first] = fmaf(x, cosines[u][j], -y * sines[u][j]);
      values[second] = fmaf(y, cosines[u][j], x * sines[u][j]);
    }
  }
};

// A head and its norm weights. `Norm` has Weight, and kHeads: how many are normalized together.
template <class Config, class Norm>
struct HeadInput {
  using T = typename Config::T;
  using Weight = typename Norm::Weight;
  using Slice = HeadSlice<Config, T>;

  Slice slice;
  HeadSlice<Config, Weight> weight;
  float squares = 0;

  // `row` points to head number `head`, and heads are `stride` apart.
  void load(const T* row, int head, int64 stride, const Weight* weights) {
    slice.load(row);
    if constexpr (is_present_v<Weight>) {
      weight.load(weights + head % Norm::kHeads * Config::kHeadSize);
    }
    if constexpr (Norm::kHeads > 1) {
#pragma unroll 16
      for (int other_head = 0; other_head < Norm::kHeads; ++other_head) {
        Slice other;
        other.load(row + (other_head - head) * stride);
        squares = other.sum_squares(squares);
      }
    }
  }

  // The whole warp must call this.
  auto transform(const Rotation<Config>& rotation, float eps) const {
    typename Slice::Values values;
    float inverse_rms = 1;
    if constexpr (is_present_v<Weight>) {
      const float sum =
          warp_reduce_sum<Slice::kLanes>(Norm::kHeads > 1 ? squares : slice.sum_squares());
      inverse_rms = rsqrtf(fmaf(sum, 1.0f / (Norm::kHeads * Config::kHeadSize), eps));
    }
#pragma unroll
    for (int i = 0; i < Slice::kCount; ++i) {
      values[i] = slice[i];
      if constexpr (is_present_v<Weight>) values[i] *= weight[i];
    }
    rotation.apply(values);  // It commutes with the norm's factor, so it overlaps the reduction.
    typename Slice::Rounded result;
#pragma unroll
    for (int i = 0; i < Slice::kCount; ++i) {
      result.vectors[i / Slice::kLength].elements[i % Slice::kLength] =
          from_float<T>(values[i] * inverse_rms);
    }
    return result;
  }
};

// Transforms `Count` heads of one token with the whole block, into `get_destination(head)`.
template <class Config, class Norm, int Count, class GetDestination>
inline void transform_heads(const Heads<const typename Config::T>& x, int64 sequence, int token,
                            const Rotation<Config>& rotation, const typename Norm::Weight* weights,
                            float eps, GetDestination get_destination) {
  constexpr int kStep = Config::kThreads / Config::kLanesPerHead;
  constexpr int kLoadsInFlight = const_min(4, ceil_div(Count, kStep));
  for (int first = 0; first < Count; first += kLoadsInFlight * kStep) {
    const int head = first + threadIdx.x / Config::kLanesPerHead;
    HeadInput<Config, Norm> inputs[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int source = min(head + i * kStep, Count - 1);
      inputs[i].load(&x(sequence, source, token), source, x.strides[1], weights);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const auto result = inputs[i].transform(rotation, eps);
      if (head + i * kStep >= Count) continue;
      result.store([&](int column) { return get_destination(head + i * kStep) + column; });
    }
  }
}

// A block handles one token.
template <class Config>
struct Rope {
  using T = typename Config::T;

  Heads<const T> x;
  Heads<T> out;
  const typename Config::Position* offsets;
  const float* frequencies;
  int64 length;
  float64 scale;

  void run() const {
    const uint32 sequence = blockIdx.x / uint32(length), token = blockIdx.x % uint32(length);
    pdl_wait();
    pdl_launch_dependents();
    Rotation<Config> rotation;
    rotation.load(frequencies);
    rotation.set_position(int64(offsets[sequence]) + token, scale);
    transform_heads<Config, typename Config::QueryNorm, Config::kHeads>(
        x, sequence, token, rotation, nullptr, 0,
        [&](int head) { return &out(sequence, head, token); });
  }
};

// What `cached_attention` adds to an `AttentionProblem`.
template <class Config>
struct NewTokens {
  Heads<const typename Config::T> k, v;
  const float* frequencies;
  const typename Config::QueryNorm::Weight* q_norm;
  const typename Config::KeyNorm::Weight* k_norm;
  float64 rope_scale, eps;
};

// Writes the transformed queries to `queries`, and appends to the caches. A block handles one
// token.
template <class Config>
struct AttentionAppend {
  using T = typename Config::T;
  static constexpr int kValueVectors = Config::kValueSize * sizeof(T) / sizeof(uint4);

  AttentionProblem<Config> problem;
  NewTokens<Config> tokens;
  Heads<T> queries;

  void run() const {
    const uint32 length = problem.length, sequence = blockIdx.x / length;
    const int token = blockIdx.x % length;
    pdl_wait();
    pdl_launch_dependents();
    Rotation<Config> rotation;
    rotation.load(tokens.frequencies);
    const int position = problem.load_position(sequence) + token;
    rotation.set_position(position, tokens.rope_scale);
    transform_heads<Config, typename Config::QueryNorm, Config::kKeyHeads * Config::kGroupSize>(
        problem.q, sequence, token, rotation, tokens.q_norm, tokens.eps,
        [&](int head) { return &queries(sequence, head, token); });
    if (position < 0 || position >= problem.capacity) return;
    transform_heads<Config, typename Config::KeyNorm, Config::kKeyHeads>(
        tokens.k, sequence, token, rotation, tokens.k_norm, tokens.eps,
        [&](int head) { return &problem.keys(sequence, head, position); });
    for (int i = threadIdx.x; i < Config::kKeyHeads * kValueVectors; i += Config::kThreads) {
      const int head = i / kValueVectors, index = i % kValueVectors;
      reinterpret_cast<uint4*>(&problem.values(sequence, head, position))[index] =
          reinterpret_cast<const uint4*>(&tokens.v(sequence, head, token))[index];
    }
  }
};
