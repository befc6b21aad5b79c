// Descriptors of the fused operations. They hold no tensors: each operand is an index into the
// input or output list of the call. A backend implements one function per operation.
#pragma once

#include <optional>

#include "formats.h"

namespace moe_core {

// The index of an input tensor; false if the operand is absent. Inputs are row-contiguous, except
// for the tensors of a projection.
struct Input {
  int index = -1;
  explicit operator bool() const { return index >= 0; }
};

// The index of an output tensor; false if it is not computed. Outputs are row-contiguous.
struct Output {
  int index = -1;
  explicit operator bool() const { return index >= 0; }
};

// Every tensor has a leading expert axis, a contiguous last axis and non-negative strides.
struct ProjectionInputs {
  Format format;
  Input weight, scales, biases, global_scale, bias;
};

// `tensors` maps an Input to a tensor that has shape(axis) and itemsize().
int get_expert_count(const auto& tensors, const ProjectionInputs& p) {
  return tensors[p.weight].shape(0);
}
int get_output_dim(const auto& tensors, const ProjectionInputs& p) {
  return tensors[p.weight].shape(1);
}
int get_input_dim(const auto& tensors, const ProjectionInputs& p) {
  return tensors[p.weight].shape(2) * tensors[p.weight].itemsize() * 8 / p.format.bits;
}

// The model's expert count. With a slot map, the weights hold only the cached experts.
int get_id_count(const auto& tensors, Input slot_map, const ProjectionInputs& p) {
  return slot_map ? tensors[slot_map].shape(0) : get_expert_count(tensors, p);
}

struct ExpertsInputs {
  std::optional<ProjectionInputs> gate;
  ProjectionInputs up, down;
  Activation activation;
};

// The MoE layer. Without `scores`, it returns the output of each (token, expert) pair instead of
// their weighted sum.
struct Moe {
  static constexpr const char* kName = "Moe";
  Input x, ids, scores, slot_map, shared_gate;
  ExpertsInputs experts;
  std::optional<ExpertsInputs> shared;
};

struct DownAccumulate {
  static constexpr const char* kName = "DownAccumulate";
  Input gate_out, up_out, ids, scores;
  ProjectionInputs down;
  Activation activation;
};

struct RmsNorm {
  static constexpr const char* kName = "RmsNorm";
  Input x, weight;
  float eps;
};

// residual + scale * projection(x), where x is normalized if there is a `norm_weight`.
struct Linear {
  static constexpr const char* kName = "Linear";
  Input x;
  ProjectionInputs projection;
  Input residual = {}, norm_weight = {};
  float eps = 0, scale = 1;
};

// The output is float32, without the linear bias.
struct Dequantize {
  ProjectionInputs projection;
};

// The dequantized rows `ids` of one matrix. Negative ids count from its end, and ids that are out
// of range give NaN.
struct Embed {
  static constexpr const char* kName = "Embed";
  Input ids;
  ProjectionInputs table;
};

// sum(scores * (pairs + bias[ids])) + sigmoid(x . shared_gate) * shared. Only `pairs` is required;
// without `scores` there is one pair per token, with weight 1.
struct Combine {
  static constexpr const char* kName = "Combine";
  Input pairs, scores, ids, bias, shared, x, shared_gate;
};

// The router's score function. metal/moe/route.metal uses the same values.
enum class Scoring { Softmax, Sigmoid, SqrtSoftplus };
inline constexpr const char* kScoringNames[] = {"softmax", "sigmoid", "sqrtsoftplus"};

// Top-k expert selection. Without group-limited routing, groups = top_groups = 1.
struct Route {
  static constexpr const char* kName = "Route";
  static constexpr int kMaxExperts = 4096, kMaxGroups = 256;
  static constexpr float kSumEpsilon = 1e-20f;  // Added to the denominator of the normalization.

  struct Settings {
    int top_k;
    Scoring scoring;
    int groups, top_groups;
    bool sums_top_two, normalizes;
    float scale;
  };

  Input logits, bias;
  Settings settings;
  Output ids, scores;

  bool limits_groups() const { return settings.top_groups < settings.groups; }
  // Scores are monotonic in the logits, which remain distinct where scores saturate.
  bool ranks_logits() const { return !bias && !limits_groups(); }
};

// RmsNorm if there is a `norm_weight`, the router's Linear, Route and Moe, plus `residual`.
struct MoeBlock {
  static constexpr const char* kName = "MoeBlock";
  Input x, residual, norm_weight, router_bias, shared_gate;
  ProjectionInputs router;
  Route::Settings routing;
  ExpertsInputs experts;
  std::optional<ExpertsInputs> shared;
  float eps;
};

// Gated DeltaNet. For the next three operations, the independent unit is a sequence, not a token.
// On the CPU, `windows` or `states` without a token axis receives only the final state, and may be
// the input's own memory.
inline constexpr int kMaxHeadSize = 256;

struct ConvChain {
  static constexpr const char* kName = "ConvChain";
  static constexpr int kMaxTaps = 8;
  static constexpr float kEps = 1e-6f;
  Input x, window, weight;
  int key_heads, key_dim;
  Output out, windows;
};

// `z` and `norm_weight` are both present or both absent.
struct StateChain {
  static constexpr const char* kName = "StateChain";
  Input q, k, v, decay, beta, state, z, norm_weight;
  float eps;
  Output y, states;
};

struct Rollback {
  static constexpr const char* kName = "Rollback";
  Input initial, snapshots, keep;
};

// Hyper-connections: new_streams = post * (block + add) + comb^T streams. With a projection,
// matmul_output = projection(block) replaces `block` in that formula.
struct Expand {
  static constexpr const char* kName = "Expand";
  Input block, add, streams, post, comb;
  std::optional<ProjectionInputs> projection;
  Output new_streams, matmul_output;
};

// Up to four stages, each enabled by its operands:
// 1. Expand, without a projection. Later stages read its new streams.
// 2. The mix projection.
// 3. The split of the mix into pre, post and comb (only pre for the output head).
// 4. The sum of the streams, weighted by `weights` or else by `pre`.
struct Enter {
  static constexpr const char* kName = "Enter";
  static constexpr int kMaxStreams = 8, kMaxMixSize = kMaxStreams * (2 + kMaxStreams);

  struct Settings {
    int stream_count;
    int iterations;
    float eps, norm_eps;
  };

  std::optional<Expand> expand;
  Input streams, mix, weights, scale, base, norm_weight;
  std::optional<ProjectionInputs> projection;
  Settings settings;
  Output y, normed, pre, post, comb;

  int get_mix_size() const {
    return settings.stream_count * (comb ? 2 + settings.stream_count : 1);
  }
};

}  // namespace moe_core
