// The hyper-connection residual update:
//   expanded[j] = post[j] * (out + add) + sum over i of comb[i][j] * streams[i].
// Every kernel that expands uses this code, so their results are bitwise identical.
#pragma once

#include "common/arrays.cuh"
#include "common/row_vector.cuh"

// `Config` has kStreams, kWidth and the dtypes below. If Post is None, nothing is expanded.
template <class Config>
struct Expansion {
  using Stream = typename Config::Stream;
  static constexpr int kStreams = Config::kStreams, kWidth = Config::kWidth;
  static constexpr bool kIsEnabled = is_present_v<typename Config::Post>;

  const typename Config::Out* out;
  const typename Config::Add* add;
  const Stream* streams;
  const typename Config::Post* post;
  const typename Config::Comb* comb;
  Stream* expanded;

  // The coefficients of one output stream.
  struct Coefficients {
    float post, comb[kStreams];

    template <class GetStream>
    float apply(float layer_output, GetStream get_stream) const {
      float value = __fmul_rn(post, layer_output);
#pragma unroll
      for (int i = 0; i < kStreams; ++i) value = fmaf(comb[i], get_stream(i), value);
      return value;
    }
  };

  Coefficients load_coefficients(int64 token, int stream) const {
    Coefficients result = {load_optional(post, token * kStreams + stream, 0)};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      result.comb[i] = load_optional(comb, (token * kStreams + i) * kStreams + stream, 0);
    }
    return result;
  }

  static int64 get_row_offset(int64 token, int stream) {
    return (token * kStreams + stream) * kWidth;
  }

  // `Count` columns of all inputs of one token.
  template <int Count>
  struct Inputs {
    RowVector<typename Config::Out, Count, kWidth> out;
    RowVector<typename Config::Add, Count, kWidth> add;
    RowVector<Stream, Count, kWidth> streams[kStreams];

    void load(const Expansion& expansion, int64 token, int column) {
      out.load(expansion.out + token * kWidth, column);
      add.load(expansion.add + token * kWidth, column);
#pragma unroll
      for (int i = 0; i < kStreams; ++i) {
        streams[i].load(expansion.streams + get_row_offset(token, i), column);
      }
    }

    RowVector<Stream, Count, kWidth> compute_stream(const Coefficients& coefficients) const {
      float values[Count];
#pragma unroll
      for (int c = 0; c < Count; ++c) {
        values[c] = coefficients.apply(out[c] + add[c], [&](int i) { return streams[i][c]; });
      }
      RowVector<Stream, Count, kWidth> result;
      result.pack(values);
      return result;
    }
  };

  void prefetch_inputs(int64 token, int column) const {
    if (column >= kWidth) return;
    prefetch_l2(out + token * kWidth + column);
    prefetch_l2(add + token * kWidth + column);
    prefetch_l2(post + token * kStreams);
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      prefetch_l2(streams + get_row_offset(token, i) + column);
      prefetch_l2(comb + (token * kStreams + i) * kStreams);
    }
  }
};
