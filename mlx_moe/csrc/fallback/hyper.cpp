#include "fallback/fallback.h"
#include "fallback/graph_builder.h"

namespace mlx_moe {
namespace {

array compute_mix(const GraphBuilder& graph, const Enter& op, const array& streams) {
  const array flat = mx::flatten(streams, 1, 2, graph.s);
  return graph.multiply(
      graph.project(flat, *op.projection, std::nullopt),
      graph.compute_inverse_norm(flat, 1.0f / flat.shape(1), op.settings.norm_eps));
}

// Returns pre, post and comb, or only pre for the output head.
Arrays split_mix(const GraphBuilder& graph, const Enter& op, const array& mix) {
  const int n = op.settings.stream_count;
  const float eps = op.settings.eps;
  const array scale = mx::flatten(graph.to_float32(graph.in[op.scale]), graph.s),
              base = graph.to_float32(graph.in[op.base]);
  const auto get_logits = [&](int section, int size) {
    const int first = section * n, end = first + size;
    return graph.add(graph.multiply(graph.slice(mix, 1, first, end),
                                    graph.slice(scale, 0, section, section + 1)),
                     graph.slice(base, 0, first, end));
  };
  const array pre = graph.add(mx::sigmoid(get_logits(0, n), graph.s), eps);
  if (!op.comb) return {pre};
  const array comb_logits = mx::unflatten(get_logits(2, n * n), 1, {n, n}, graph.s);
  array comb = graph.normalize(graph.add(mx::softmax(comb_logits, -1, true, graph.s), eps), 1, eps);
  for (int i = 1; i < op.settings.iterations; ++i)
    comb = graph.normalize(graph.normalize(comb, 2, eps), 1, eps);
  return {pre, graph.multiply(mx::sigmoid(get_logits(1, n), graph.s), 2), comb};
}

}  // namespace

Arrays build_fallback(const Expand& op, Inputs in, mx::Stream s) {
  const GraphBuilder graph{in, s};
  array block = in[op.block];
  if (op.projection) {
    block = graph.project(mx::astype(block, graph.get_matmul_dtype(block), s), *op.projection,
                          std::nullopt);
  }
  const array added = op.add ? graph.add(graph.to_float32(block), graph.to_float32(in[op.add]))
                             : graph.to_float32(block);
  const array mixed = mx::matmul(mx::swapaxes(graph.to_float32(in[op.comb]), 1, 2, s),
                                 graph.to_float32(in[op.streams]), s);
  const array streams = graph.add(
      graph.multiply(graph.to_column(graph.to_float32(in[op.post])), mx::expand_dims(added, 1, s)),
      mixed);
  return op.matmul_output ? Arrays{streams, block} : Arrays{streams};
}

Arrays build_fallback(const Enter& op, Inputs in, mx::Stream s) {
  const GraphBuilder graph{in, s};
  Arrays outputs, coefficients;
  OptionalArray streams = in.find(op.streams);
  if (op.expand) {
    streams = mx::astype(build_fallback(*op.expand, in, s)[0], streams->dtype(), s);
    outputs.push_back(*streams);
  }
  if (streams) streams = graph.to_float32(*streams);
  if (op.pre)
    coefficients = split_mix(
        graph, op, op.mix ? graph.to_float32(in[op.mix]) : compute_mix(graph, op, *streams));
  if (streams) {
    const array weights = op.weights ? graph.to_float32(in[op.weights]) : coefficients[0];
    const array y = mx::squeeze(mx::matmul(mx::expand_dims(weights, 1, s), *streams, s), 1, s);
    if (op.y) outputs.push_back(y);
    if (op.normed) outputs.push_back(graph.rms_norm(y, op.norm_weight, op.settings.norm_eps));
  }
  outputs.insert(outputs.end(), coefficients.begin(), coefficients.end());
  return outputs;
}

}  // namespace mlx_moe
