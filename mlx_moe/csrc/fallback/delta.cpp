// Dot products use multiply and sum: unlike matmul, their summation order is batch-invariant.
#include "fallback/fallback.h"
#include "fallback/graph_builder.h"

namespace mlx_moe {

Arrays build_fallback(const ConvChain& op, Inputs in, mx::Stream s) {
  const GraphBuilder graph{in, s};
  const int token_count = in[op.x].shape(1), channel_count = in[op.x].shape(2),
            tap_count = in[op.weight].shape(1);
  const array history =
      mx::concatenate({graph.to_float32(in[op.window]), graph.to_float32(in[op.x])}, 1, s);
  const array weight = mx::transpose(graph.to_float32(in[op.weight]), s);
  array sum(0.0f);
  Arrays windows;
  for (int tap = 0; tap < tap_count; ++tap) {
    const array rows = graph.slice(history, 1, tap, tap + token_count);
    sum = graph.add(sum, graph.multiply(rows, graph.slice(weight, 0, tap, tap + 1)));
    if (tap > 0) windows.push_back(rows);
  }
  const array activated = graph.silu(sum);
  const int normed_channels = 2 * op.key_heads * op.key_dim;
  const array heads =
      mx::unflatten(graph.slice(activated, 2, 0, normed_channels), 2, {-1, op.key_dim}, s);
  const array normalized = mx::flatten(
      graph.multiply(heads, graph.compute_inverse_norm(heads, 1, ConvChain::kEps)), 2, 3, s);
  return {mx::concatenate({normalized, graph.slice(activated, 2, normed_channels, channel_count)},
                          2, s),
          mx::stack(windows, 2, s)};
}

Arrays build_fallback(const StateChain& op, Inputs in, mx::Stream s) {
  const GraphBuilder graph{in, s};
  const int heads_per_key_head = in[op.v].shape(2) / in[op.k].shape(2);
  const auto repeat_key_heads = [&](Input keys) {
    return mx::expand_dims(mx::repeat(graph.to_float32(in[keys]), heads_per_key_head, 2, s), 3, s);
  };
  const array q = repeat_key_heads(op.q), k = repeat_key_heads(op.k),
              v = graph.to_float32(in[op.v]);
  const array decay = graph.to_column(graph.to_float32(in[op.decay])),
              beta = graph.to_column(graph.to_float32(in[op.beta]));
  Arrays states{mx::expand_dims(in[op.state], 1, s)}, outputs;
  for (int t = 0; t < v.shape(1); ++t) {
    const auto slice_token = [&](const array& a) { return graph.slice(a, 1, t, t + 1); };
    const array decayed =
        graph.multiply(graph.to_float32(states.back()), graph.to_column(slice_token(decay)));
    const array error =
        mx::subtract(slice_token(v), graph.sum(graph.multiply(decayed, slice_token(k)), -1), s);
    const array next = graph.add(
        decayed,
        graph.multiply(graph.to_column(graph.multiply(error, slice_token(beta))), slice_token(k)));
    outputs.push_back(graph.sum(graph.multiply(next, slice_token(q)), -1));
    states.push_back(mx::astype(next, in[op.state].dtype(), s));
  }
  array y = graph.multiply(mx::concatenate(outputs, 1, s), 1 / std::sqrt(float(k.shape(-1))));
  if (op.z)
    y = graph.multiply(graph.rms_norm(y, op.norm_weight, op.eps),
                       graph.silu(graph.to_float32(in[op.z])));
  return {y, mx::concatenate({states.begin() + 1, states.end()}, 1, s)};
}

array build_fallback(const Rollback& op, Inputs in, mx::Stream s) {
  const array &initial = in[op.initial], &snapshots = in[op.snapshots];
  if (snapshots.shape(1) == 0) return initial;
  mx::Shape shape(snapshots.ndim(), 1);
  shape[0] = initial.shape(0);
  const array keep = mx::reshape(mx::astype(in[op.keep], mx::int64, s), shape, s);
  const array last =
      mx::subtract(mx::clip(keep, array(1), array(snapshots.shape(1)), s), array(1), s);
  return mx::where(mx::squeeze(mx::greater(keep, array(0), s), 1, s),
                   mx::squeeze(mx::take_along_axis(snapshots, last, 1, s), 1, s), initial, s);
}

}  // namespace mlx_moe
