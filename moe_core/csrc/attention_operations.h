// Descriptors of RoPE and the attention operations. Tensors with a head axis may have any strides,
// provided that the last axis is contiguous. Heads may have any size.
#pragma once

#include <cstdint>

#include "operations.h"

namespace moe_core {

// Token t of sequence b is at position offsets[b] + t, or without `offsets` at offset + t.
struct Positions {
  Input offsets;
  int64_t offset = 0;
};

// Rotates the first 2 * frequencies.size() values of a head. `frequencies` is float32.
struct Rotation {
  Input frequencies;
  bool is_interleaved = false;
  float scale = 1;
};

// x is [B, heads, L, D].
struct Rope {
  static constexpr const char* kName = "Rope";
  Input x;
  Positions positions;
  Rotation rotation;
};

// The normalizer of a softmax over the last axis of a row-contiguous x.
struct LogSumExp {
  static constexpr const char* kName = "SoftmaxNormalizer";  // MLX has a LogSumExp.
  Input x;
};

struct Softmax {
  Input sinks;
  float scale;
  int window = 0;  // The number of keys that a causal query sees, or 0 for all.
};

// q, k and v are [B, heads, tokens, D]. `mask` has 4 axes with any strides, of which those of size
// 1 are broadcast. It is additive, or boolean if its type is Uint8.
struct Attention {
  static constexpr const char* kName = "Attention";
  Input q, k, v, mask;
  Softmax softmax;
  bool is_causal;
};

// q, k, v and `gate` are [B, L, heads, D], and `out` is [B, L, Hq * Dv]. The caches are outputs
// that already hold the earlier tokens, and may be strided like the inputs.
struct CachedAttention {
  static constexpr const char* kName = "CachedAttention";
  Input q, k, v, gate;
  Positions positions;
  Rotation rotation;  // Its frequencies are optional.
  Input q_norm, k_norm;
  float eps;
  Softmax softmax;
  Output out, key_cache, value_cache;
};

// The attention half of a decoder layer, for x [B, L, H]:
// x + scale * o(attention(q(h), k(h), v(h))), where h is the RMSNorm of x.
struct AttentionBlock {
  static constexpr const char* kName = "AttentionBlock";
  Input x, norm_weight;
  ProjectionInputs q, k, v, o;
  float scale;
  CachedAttention
      attention;  // Without q, k and v. Its `out` is [B, L, H], and its `eps` is h's too.
};

}  // namespace moe_core
