#pragma once

#include "ops/call_builder.h"

namespace mlx_moe {

// Without scores, returns each pair's output.
inline array moe(const array& x, const array& ids, const OptionalArray& scores,
                 const Experts& experts, const OptionalArray& slot_map, const Experts* shared,
                 const OptionalArray& shared_gate, std::optional<mx::Dtype> out_dtype,
                 mx::StreamOrDevice s) {
  CallBuilder call(s);
  const Moe op{.x = call.add_token_input(x),
               .ids = call.add_token_input(ids),
               .scores = call.add_token_input(scores),
               .slot_map = call.add_common_input(slot_map),
               .shared_gate = call.add_common_input(shared_gate),
               .experts = call.add_weights(experts),
               .shared = shared ? std::optional(call.add_weights(*shared)) : std::nullopt};
  const mx::Shape row_shape =
      scores ? mx::Shape{x.shape(-1)} : mx::Shape{ids.shape(-1), x.shape(-1)};
  return call.build_output(op, x.ndim() - 1, row_shape, out_dtype.value_or(x.dtype()));
}

inline array down_accumulate(const OptionalArray& gate_out, const array& up_out, const array& ids,
                             const array& scores, const Projection& down,
                             const Activation& activation, mx::StreamOrDevice s) {
  CallBuilder call(s);
  const DownAccumulate op{.gate_out = call.add_token_input(gate_out),
                          .up_out = call.add_token_input(up_out),
                          .ids = call.add_token_input(ids),
                          .scores = call.add_token_input(scores),
                          .down = call.add_weights(down),
                          .activation = activation};
  return call.build_output(op, ids.ndim() - 1, {down.weight.shape(1)}, mx::float32);
}

inline array rms_norm(const array& x, const OptionalArray& weight, float eps,
                      mx::StreamOrDevice s) {
  CallBuilder call(s);
  const RmsNorm op{call.add_token_input(x), call.add_common_input(weight), eps};
  return call.build_output(op, x.ndim() - 1, {x.shape(-1)}, x.dtype());
}

inline array embed(const array& ids, const Projection& table, mx::Dtype dtype,
                   mx::StreamOrDevice s) {
  CallBuilder call(s);
  const Embed op{call.add_token_input(ids), call.add_weights(table)};
  return call.build_output(op, ids.ndim(), {get_input_dim(call.get_inputs(), op.table)}, dtype);
}

inline array linear(const array& x, const Projection& projection, const OptionalArray& norm_weight,
                    float eps, const OptionalArray& residual, float scale,
                    std::optional<mx::Dtype> out_dtype, mx::StreamOrDevice s) {
  CallBuilder call(s);
  Linear op{.x = call.add_token_input(x), .projection = {}, .eps = eps, .scale = scale};
  op.residual = call.add_token_input(residual);
  op.norm_weight = call.add_common_input(norm_weight);
  op.projection = call.add_weights(projection);
  return call.build_output(op, x.ndim() - 1, {projection.weight.shape(1)},
                           out_dtype.value_or(x.dtype()));
}

inline Route::Settings make_route_settings(int top_k, Scoring scoring, std::optional<int> groups,
                                           std::optional<int> top_groups,
                                           const std::string& group_score, bool normalizes,
                                           float scale) {
  return {top_k,      scoring, groups.value_or(1), top_groups.value_or(1), group_score == "top2",
          normalizes, scale};
}

inline array moe_block(const array& x, const Projection& router, const Experts& experts, int top_k,
                       Scoring scoring, const OptionalArray& bias, std::optional<int> groups,
                       std::optional<int> top_groups, const std::string& group_score,
                       bool normalizes, float scale, const Experts* shared,
                       const OptionalArray& shared_gate, const OptionalArray& norm_weight,
                       float eps, const OptionalArray& residual, mx::StreamOrDevice s) {
  CallBuilder call(s);
  const MoeBlock op{.x = call.add_token_input(x),
                    .residual = call.add_token_input(residual),
                    .norm_weight = call.add_common_input(norm_weight),
                    .router_bias = call.add_common_input(bias),
                    .shared_gate = call.add_common_input(shared_gate),
                    .router = call.add_weights(router),
                    .routing = make_route_settings(top_k, scoring, groups, top_groups, group_score,
                                                   normalizes, scale),
                    .experts = call.add_weights(experts),
                    .shared = shared ? std::optional(call.add_weights(*shared)) : std::nullopt,
                    .eps = eps};
  return call.build_output(op, x.ndim() - 1, {x.shape(-1)}, x.dtype());
}

inline array reduce_pairs(const array& pairs, const array& scores, const OptionalArray& bias,
                          const OptionalArray& ids, std::optional<mx::Dtype> out_dtype,
                          mx::StreamOrDevice s) {
  CallBuilder call(s);
  Combine op;
  op.pairs = call.add_token_input(pairs);
  op.scores = call.add_token_input(scores);
  op.ids = call.add_token_input(ids);
  op.bias = call.add_common_input(bias);
  return call.build_output(op, pairs.ndim() - 2, {pairs.shape(-1)},
                           out_dtype.value_or(pairs.dtype()));
}

inline array add_shared(const array& routed, const array& shared_out, const OptionalArray& x,
                        const OptionalArray& gate_weight, mx::StreamOrDevice s) {
  CallBuilder call(s);
  Combine op;
  op.pairs = call.add_token_input(routed);
  op.shared = call.add_token_input(shared_out);
  op.x = call.add_token_input(x);
  op.shared_gate = call.add_common_input(gate_weight);
  return call.build_output(op, routed.ndim() - 1, {routed.shape(-1)}, shared_out.dtype());
}

// Returns ids and scores.
inline Arrays route(const array& logits, const OptionalArray& bias, const Route::Settings& settings,
                    mx::StreamOrDevice s) {
  CallBuilder call(s);
  const Route op{.logits = call.add_token_input(logits),
                 .bias = call.add_common_input(bias),
                 .settings = settings,
                 .ids = call.add_output({settings.top_k}, mx::int32),
                 .scores = call.add_output({settings.top_k}, mx::float32)};
  Arrays outputs = call.build_outputs(op, logits.ndim() - 1);
  // MLX's gather rejects indices that depend on a differentiated input.
  if (outputs[0].is_tracer()) outputs[0] = mx::stop_gradient(outputs[0], s);
  return outputs;
}

}  // namespace mlx_moe
