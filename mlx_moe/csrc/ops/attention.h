#pragma once

#include <cmath>
#include <variant>

#include "ops/call_builder.h"

namespace mlx_moe {

// The position of each sequence's first token, or one position for all.
using Offset = std::variant<array, int64_t>;

inline Positions add_positions(CallBuilder& call, const Offset& offset) {
  if (const array* offsets = std::get_if<array>(&offset)) return {call.add_token_input(*offsets)};
  return {{}, std::get<int64_t>(offset)};
}

inline Softmax add_softmax(CallBuilder& call, int head_size, std::optional<float> scale,
                           std::optional<int> window, const OptionalArray& sinks) {
  return {call.add_common_input(sinks), scale.value_or(1 / std::sqrt(head_size)),
          window.value_or(0)};
}

// Over the last axis, which is kept.
inline array logsumexp(const array& x, mx::StreamOrDevice s) {
  CallBuilder call(s);
  return call.build_output(LogSumExp{call.add_token_input(x)}, x.ndim() - 1, {1}, x.dtype());
}

inline array rope(const array& x, const Offset& offset, const array& frequencies,
                  bool is_interleaved, float scale, mx::StreamOrDevice s) {
  CallBuilder call(s);
  const Rope op{.x = call.add_view_input(x),
                .positions = add_positions(call, offset),
                .rotation = {call.add_common_input(frequencies), is_interleaved, scale}};
  return call.build_output(op, 1, get_trailing_shape(x, 1), x.dtype());
}

inline array attention(const array& q, const array& k, const array& v, std::optional<float> scale,
                       OptionalArray mask, bool is_causal, std::optional<int> window,
                       const OptionalArray& sinks, mx::StreamOrDevice s) {
  if (mask) {
    mx::Shape shape = concatenate_shapes(mx::Shape(4 - mask->ndim(), 1), mask->shape());
    shape[0] = q.shape(0);
    mask = mx::broadcast_to(*mask, shape, s);
  }
  CallBuilder call(s);
  const Attention op{.q = call.add_view_input(q),
                     .k = call.add_view_input(k),
                     .v = call.add_view_input(v),
                     .mask = call.add_view_input(mask),
                     .softmax = add_softmax(call, q.shape(3), scale, window, sinks),
                     .is_causal = is_causal};
  return call.build_output(op, 1, {q.shape(1), q.shape(2), v.shape(3)}, q.dtype());
}

// Returns the output and both caches.
inline Arrays cached_attention(const array& q, const array& k, const array& v,
                               const array& key_cache, const array& value_cache,
                               const Offset& positions, const OptionalArray& frequencies,
                               bool is_interleaved, float rope_scale, std::optional<float> scale,
                               const OptionalArray& q_norm, const OptionalArray& k_norm, float eps,
                               std::optional<int> window, const OptionalArray& sinks,
                               const OptionalArray& gate, mx::StreamOrDevice s) {
  CallBuilder call(s);
  const Output out = call.add_output({q.shape(1), q.shape(2) * v.shape(3)}, q.dtype());
  const Output keys = call.add_updated_input(key_cache),
               values = call.add_updated_input(value_cache);
  const CachedAttention op{
      .q = call.add_view_input(q),
      .k = call.add_view_input(k),
      .v = call.add_view_input(v),
      .gate = call.add_view_input(gate),
      .positions = add_positions(call, positions),
      .rotation = {call.add_common_input(frequencies), is_interleaved, rope_scale},
      .q_norm = call.add_common_input(q_norm),
      .k_norm = call.add_common_input(k_norm),
      .eps = eps,
      .softmax = add_softmax(call, q.shape(3), scale, window, sinks),
      .out = out,
      .key_cache = keys,
      .value_cache = values};
  return call.build_outputs(op, 1);
}

// For mlx_moe.lm, which has checked the dtypes. Returns the output and both caches.
inline Arrays attention_block(const array& x, const array& key_cache, const array& value_cache,
                              int64_t offset, const array& norm_weight, float eps,
                              const Projection& q, const Projection& k, const Projection& v,
                              const Projection& o, float residual_scale, const array& frequencies,
                              bool is_interleaved, float rope_scale, float scale,
                              const OptionalArray& q_norm, const OptionalArray& k_norm,
                              const OptionalArray& sinks, mx::StreamOrDevice s) {
  CallBuilder call(s);
  AttentionBlock op{};
  CachedAttention& attention = op.attention;
  attention.out = call.add_output(get_trailing_shape(x, 1), x.dtype());
  attention.key_cache = call.add_updated_input(key_cache);
  attention.value_cache = call.add_updated_input(value_cache);
  op.x = call.add_token_input(is_known_contiguous(x) ? x : mx::contiguous(x, false, s));
  op.norm_weight = call.add_common_input(norm_weight);
  op.q = call.add_weights(q);
  op.k = call.add_weights(k);
  op.v = call.add_weights(v);
  op.o = call.add_weights(o);
  op.scale = residual_scale;
  attention.positions.offset = offset;
  attention.rotation = {call.add_common_input(frequencies), is_interleaved, rope_scale};
  attention.q_norm = call.add_common_input(q_norm);
  attention.k_norm = call.add_common_input(k_norm);
  attention.eps = eps;
  attention.softmax = {call.add_common_input(sinks), scale};

  const Inputs in = call.get_inputs();
  const auto has_shape = [&](const ProjectionInputs& p, int rows, int columns) {
    return get_output_dim(in, p) == rows && get_input_dim(in, p) == columns;
  };
  const int width = x.shape(2), size = key_cache.shape(3), key_width = key_cache.shape(1) * size,
            query_width = get_output_dim(in, op.q);
  const auto is_norm_weight = [&](const OptionalArray& weight, int all_heads) {
    return !weight || weight->shape() == mx::Shape{size} || weight->shape() == mx::Shape{all_heads};
  };
  if (x.ndim() != 3 || key_cache.ndim() != 4 || key_cache.shape(0) != x.shape(0) ||
      key_cache.shape() != value_cache.shape() || value_cache.dtype() != x.dtype() ||
      norm_weight.shape() != mx::Shape{width} || !has_shape(op.q, query_width, width) ||
      !has_shape(op.k, key_width, width) || !has_shape(op.v, key_width, width) ||
      !has_shape(op.o, width, query_width) || query_width % key_width ||
      2 * frequencies.shape(0) > size || !is_norm_weight(q_norm, query_width) ||
      !is_norm_weight(k_norm, key_width) ||
      (sinks && (sinks->shape() != mx::Shape{query_width / size} ||
                 !mx::issubdtype(sinks->dtype(), mx::floating)))) {
    std::ostringstream message;
    using mx::operator<<;
    message << "[AttentionBlock] x of shape " << x.shape() << " and caches of shapes "
            << key_cache.shape() << " and " << value_cache.shape()
            << " do not match the layer's parameters.";
    throw std::invalid_argument(message.str());
  }
  return call.build_outputs(op, 1);
}

}  // namespace mlx_moe
