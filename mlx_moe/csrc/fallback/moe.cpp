#include "fallback/fallback.h"
#include "fallback/graph_builder.h"

namespace mlx_moe {

array build_fallback(const Moe& op, Inputs in, mx::Stream s) {
  const GraphBuilder graph{in, s};
  const array x = mx::astype(in[op.x], graph.get_matmul_dtype(in[op.x]), s);
  const Routing routing = graph.resolve_slots(op.ids, op.slot_map, op.experts.up);
  const array pairs = graph.compute_pair_outputs(x, routing, op.experts);
  if (!op.scores) return graph.mask(graph.to_column(routing.is_valid), pairs);
  const array routed = graph.sum_pairs(pairs, op.scores, routing.is_valid);
  if (!op.shared) return routed;
  return graph.add_shared_output(routed, graph.apply_mlp(x, *op.shared, std::nullopt), op.x,
                                 op.shared_gate);
}

array build_fallback(const DownAccumulate& op, Inputs in, mx::Stream s) {
  const GraphBuilder graph{in, s};
  const Routing routing = graph.resolve_slots(op.ids, {}, op.down);
  const array is_valid = graph.to_column(routing.is_valid);
  OptionalArray gate;
  if (op.gate_out) gate = graph.mask(is_valid, in[op.gate_out]);
  const array h = graph.activate(gate, graph.mask(is_valid, in[op.up_out]), op.activation);
  const array y = graph.project(mx::flatten(h, 0, 1, s), op.down, mx::flatten(routing.slots, s));
  const array pairs = mx::reshape(y, {h.shape(0), h.shape(1), y.shape(-1)}, s);
  return graph.sum_pairs(pairs, op.scores, routing.is_valid);
}

// Multiplying the selected rows by the identity decodes any format.
array build_fallback(const Embed& op, Inputs in, mx::Stream s) {
  Arrays rows = in.arrays;
  for (Input input : {op.table.weight, op.table.scales, op.table.biases}) {
    if (input) rows[input.index] = mx::take(in[input], in[op.ids], 1, s);
  }
  const array identity = mx::eye(get_input_dim(in, op.table), mx::float32, s);
  return mx::transpose(GraphBuilder{{rows}, s}.project(identity, op.table, std::nullopt), s);
}

array build_fallback(const Linear& op, Inputs in, mx::Stream s) {
  const GraphBuilder graph{in, s};
  const array x =
      op.norm_weight ? build_fallback(RmsNorm{op.x, op.norm_weight, op.eps}, in, s) : in[op.x];
  array y = graph.project(mx::astype(x, graph.get_matmul_dtype(in[op.x]), s), op.projection,
                          std::nullopt);
  if (op.scale != 1) y = graph.multiply(y, op.scale);
  return op.residual ? graph.add(y, graph.to_float32(in[op.residual])) : y;
}

array build_fallback(const MoeBlock& op, Inputs block_inputs, mx::Stream s) {
  Arrays arrays = block_inputs.arrays;
  const Inputs in{arrays};
  const auto add_input = [&](array a, mx::Dtype dtype) {
    arrays.push_back(mx::astype(a, dtype, s));
    return Input{static_cast<int>(arrays.size()) - 1};
  };
  Input x = op.x;
  if (op.norm_weight)
    x = add_input(build_fallback(RmsNorm{x, op.norm_weight, op.eps}, in, s), in[x].dtype());
  const Linear router{add_input(in[x], mx::float32), op.router};
  const Input logits = add_input(build_fallback(router, in, s), mx::float32);
  const Arrays routing = build_fallback(Route{logits, op.router_bias, op.routing, {}, {}}, in, s);
  const Input ids = add_input(routing[0], routing[0].dtype()),
              scores = add_input(routing[1], mx::float32);
  const array y =
      build_fallback(Moe{x, ids, scores, {}, op.shared_gate, op.experts, op.shared}, in, s);
  return op.residual ? mx::add(y, in[op.residual], s) : y;
}

array build_fallback(const Combine& op, Inputs in, mx::Stream s) {
  const GraphBuilder graph{in, s};
  array y = graph.to_float32(in[op.pairs]);
  array is_valid(true);
  if (op.bias) {
    const Routing routing = graph.validate_ids(in[op.ids], in[op.bias].shape(0));
    y = mx::add(y, mx::take(in[op.bias], routing.slots, 0, s), s);
    is_valid = routing.is_valid;
  } else if (op.ids) {
    is_valid = mx::greater_equal(mx::astype(in[op.ids], mx::int64, s), array(0), s);
  }
  if (op.scores) y = graph.sum_pairs(y, op.scores, is_valid);
  return op.shared
             ? graph.add_shared_output(y, graph.to_float32(in[op.shared]), op.x, op.shared_gate)
             : y;
}

}  // namespace mlx_moe
