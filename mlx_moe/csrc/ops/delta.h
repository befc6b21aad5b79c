#pragma once

#include "ops/call_builder.h"

namespace mlx_moe {

// Adds the output for the state after each token. The CPU kernels can instead write only the final
// state, but the fallback, and so the gradient, cannot.
inline Output add_states(CallBuilder& call, const array& tokens, const array& state,
                         bool needs_snapshots) {
  const bool has_snapshots =
      needs_snapshots || std::ranges::any_of(call.get_inputs().arrays, &array::is_tracer);
  const mx::Shape token_shape = has_snapshots ? mx::Shape{tokens.shape(1)} : mx::Shape{};
  return call.add_output(concatenate_shapes(token_shape, state.shape(), 1), state.dtype());
}

// Returns the output and the windows.
inline Arrays conv_chain(const array& x, const array& weight, const array& window, int key_heads,
                         int key_dim, bool needs_snapshots, mx::StreamOrDevice s) {
  CallBuilder call(s);
  const ConvChain op{.x = call.add_token_input(x),
                     .window = call.add_token_input(window),
                     .weight = call.add_common_input(weight),
                     .key_heads = key_heads,
                     .key_dim = key_dim,
                     .out = call.add_output(get_trailing_shape(x, 1), mx::float32),
                     .windows = add_states(call, x, window, needs_snapshots)};
  return call.build_outputs(op, 1);
}

// Returns y and the states.
inline Arrays state_chain(const array& q, const array& k, const array& v, const array& decay,
                          const array& beta, const array& state, const OptionalArray& z,
                          const OptionalArray& norm_weight, float eps, bool needs_snapshots,
                          mx::StreamOrDevice s) {
  CallBuilder call(s);
  const StateChain op{.q = call.add_token_input(q),
                      .k = call.add_token_input(k),
                      .v = call.add_token_input(v),
                      .decay = call.add_token_input(decay),
                      .beta = call.add_token_input(beta),
                      .state = call.add_token_input(state),
                      .z = call.add_token_input(z),
                      .norm_weight = call.add_common_input(norm_weight),
                      .eps = eps,
                      .y = call.add_output(get_trailing_shape(v, 1), (z ? *z : v).dtype()),
                      .states = add_states(call, v, state, needs_snapshots)};
  return call.build_outputs(op, 1);
}

inline array rollback(const array& initial, const array& snapshots, const array& keep,
                      mx::StreamOrDevice s) {
  CallBuilder call(s);
  const Rollback op{call.add_token_input(initial), call.add_token_input(snapshots),
                    call.add_token_input(keep)};
  return call.build_output(op, 1, get_trailing_shape(initial, 1), initial.dtype());
}

}  // namespace mlx_moe
