// One warp's attention over successive tiles of keys, with an online softmax.
#pragma once

#include "attention/problem.cuh"
#include "attention/tile.cuh"

// The warp has 16 queries. A lane holds rows g and g + 8, as in an `Accumulator`.
template <class Config, int Keys>
struct OnlineSoftmax {
  using T = typename Config::T;
  using Problem = AttentionProblem<Config>;
  static constexpr int kKeySteps = Keys / kMmaK, kValueSteps = ceil_div(Config::kValueSize, kMmaK);

  Accumulator scores[Keys / kMmaColumns], output[2 * kValueSteps] = {};
  Fragments<T> weights[kKeySteps];
  float maxima[2] = {kLowestFloat, kLowestFloat}, sums[2] = {}, corrections[2];

  template <class Queries, class KeyTile>
  void compute_scores(Queries& queries, int first_row, KeyTile& keys) {
    for_each_score([](float& score, int, int) { score = 0; });
#pragma unroll
    for (int column = 0; column < Config::kHeadSize; column += kMmaK) {
      Fragments<T> a, b;
      queries.template load_fragments<FragmentRole::rows>(a, first_row, column);
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        keys.template load_fragments<FragmentRole::keys>(b, step * kMmaK, column);
        multiply_fragments<T>(scores + 2 * step, a, b);
      }
    }
  }

  // Calls `visit(score, row half, index of the key in the tile)`.
  template <class Visitor>
  void for_each_score(Visitor visit) {
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) {
      visit(scores[i / 4][i / 2 % 2][i % 2], i / 2 % 2, i / 4 * 8 + 2 * get_quad_lane() + i % 2);
    }
  }

  // Replaces the scores with their exponentials, relative to the new maxima.
  void exponentiate_scores(float scale) {
    const float factor = Config::kFoldsScale ? scale * kLog2E : 1;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float maximum = fmaxf(scores[0][r][0], scores[0][r][1]);
#pragma unroll
      for (int n = 1; n < Keys / kMmaColumns; ++n) {
        maximum = fmaxf(maximum, fmaxf(scores[n][r][0], scores[n][r][1]));
      }
      maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 1));
      maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 2));
      maximum = fmaxf(maxima[r], maximum * factor);
      corrections[r] = Problem::exponentiate(maxima[r] - maximum);
      maxima[r] = maximum;
      sums[r] *= corrections[r];
    }
    for_each_score([&](float& score, int r, int) {
      score = Problem::exponentiate(fmaf(score, factor, -maxima[r]));
      sums[r] += score;
    });
  }

  // Separate from `exponentiate_scores`, which may overlap a wgmma on `weights` and `output`.
  void update_weights() {
#pragma unroll
    for (int i = 0; i < 4 * kValueSteps; ++i) {
#pragma unroll
      for (float& value : output[i / 2][i % 2]) value *= corrections[i % 2];
    }
#pragma unroll
    for (int i = 0; i < 4 * kKeySteps; ++i) {
      const float (&pair)[2] = scores[i / 2][i % 2];
      weights[i / 4][i % 2][i / 2 % 2] = to_operand<T>(pair[0], pair[1]);
    }
  }

  template <class ValueTile>
  void accumulate_values(ValueTile& values) {
#pragma unroll
    for (int i = 0; i < kKeySteps * kValueSteps; ++i) {
      Fragments<T> b;
      values.template load_fragments<FragmentRole::values>(b, i / kValueSteps * kMmaK,
                                                           i % kValueSteps * kMmaK);
      multiply_fragments<T>(output + i % kValueSteps * 2, weights[i / kValueSteps], b);
    }
  }

  float reduce_sum(int r) const { return warp_reduce_sum<4>(sums[r]); }
};
