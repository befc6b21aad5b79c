#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/eval.h"
#include "cpu/thread_pool.h"
#include "cpu/token_loops.h"

namespace moe_core::cpu {
namespace {

// The slot of each pair's expert in `weights`, or -1 if its id is out of range or not cached.
std::vector<int> get_slots(const Context& ctx, Input ids, Input slot_map,
                           const ProjectionInputs& weights, Range pairs) {
  const int slot_count = get_expert_count(ctx, weights);
  const int id_count = get_id_count(ctx, slot_map, weights);
  std::vector<int> slots(pairs.count);
  for (int i = 0; i < pairs.count; ++i) {
    const int id = load_index(ctx[ids], pairs.first + i, id_count);
    slots[i] = slot_map && id >= 0 ? load_index(ctx[slot_map], id, slot_count) : id;
  }
  return slots;
}

void run_experts(const Context& ctx, const ExpertsInputs& experts, std::span<const int> slots,
                 Input x, Range tokens, OutputRows out) {
  const TileSchedule schedule(slots);
  const ScratchRows hidden = project_gate_up(ctx, experts, schedule, get_token_rows(ctx[x], tokens),
                                             tokens.count, slots.size() / tokens.count);
  project_pairs(ctx, experts.down, schedule, hidden, out);
}

float compute_shared_gate(const Context& ctx, Input x, Input gate, size_t token) {
  if (!gate) return 1;
  const int width = ctx[gate].size();
  const float logit = ctx.kernels.dot(get_float_pointer(ctx[x], token * width),
                                      get_float_pointer(ctx[gate], 0), width);
  return 1 / (1 + std::exp(-logit));
}

// The pair outputs of one chunk, with the router's scores that weight them.
struct RoutedPairs {
  const ScratchRows& outputs;
  std::span<const int> slots;
  const TensorView& scores;
  Range tokens;

  void add_terms(size_t token, const auto& add) const {
    const size_t top_k = scores.shape(-1);
    for (size_t pair = token * top_k; pair < (token + 1) * top_k; ++pair) {
      if (slots[pair] < 0) continue;
      add(get_float_pointer(outputs[pair]), load_float(scores, tokens.first * top_k + pair));
    }
  }
};

void write_pair_outputs(const Context& ctx, const Moe& op, Range tokens, const TensorView& out) {
  const Range pairs = tokens.to_pairs(ctx[op.ids].shape(-1));
  const std::vector<int> slots = get_slots(ctx, op.ids, op.slot_map, op.experts.up, pairs);
  run_experts(ctx, op.experts, slots, op.x, tokens, get_output_rows(out, pairs.first));
  for (int i = 0; i < pairs.count; ++i) {
    if (slots[i] < 0)
      std::memset(get_output_rows(out, pairs.first + i).data, 0, out.shape(-1) * out.itemsize());
  }
}

void write_layer_output(const Context& ctx, const Moe& op, Range tokens, const TensorView& out,
                        FloatPointer residual) {
  const int top_k = ctx[op.ids].shape(-1), width = out.shape(-1);
  const std::vector<int> slots =
      get_slots(ctx, op.ids, op.slot_map, op.experts.up, tokens.to_pairs(top_k));
  const ScratchRows outputs(ctx, slots.size(), width),
      shared(ctx, op.shared ? tokens.count : 0, width);
  run_experts(ctx, op.experts, slots, op.x, tokens, get_output_rows(outputs));
  if (op.shared) {
    run_experts(ctx, *op.shared, std::vector(tokens.count, 0), op.x, tokens,
                get_output_rows(shared));
  }
  const RoutedPairs routed{outputs, slots, ctx[op.scores], tokens};
  for_each_row(tokens.count, size_t{1} * top_k * width, [&](size_t t) {
    const float gate_value = compute_shared_gate(ctx, op.x, op.shared_gate, tokens.first + t);
    store_weighted_sum(ctx.kernels, out, tokens.first + t, [&](const auto& add) {
      routed.add_terms(t, add);
      if (op.shared) add(get_float_pointer(shared[t]), gate_value);
    });
    if (!residual.data) return;
    // Added to the rounded output, so that the result is bitwise that of the separate ops.
    store_weighted_sum(ctx.kernels, out, tokens.first + t, [&](const auto& add) {
      add(get_float_pointer(out, (tokens.first + t) * width), 1);
      add(residual + (tokens.first + t) * width, 1);
    });
  });
}

void run_layer(const Context& ctx, const Moe& op, FloatPointer residual) {
  const TensorView& out = ctx.outputs[0];
  const size_t hidden = ctx[op.x].shape(-1), top_k = ctx[op.ids].shape(-1);
  const auto floats_per_pair = [&](const ExpertsInputs& e) {
    return hidden + get_output_dim(ctx, e.up);
  };
  const size_t floats_per_token =
      hidden + top_k * floats_per_pair(op.experts) + (op.shared ? floats_per_pair(*op.shared) : 0);
  for_each_chunk(ctx[op.x].size() / hidden, floats_per_token, [&](Range tokens) {
    if (op.scores) return write_layer_output(ctx, op, tokens, out, residual);
    write_pair_outputs(ctx, op, tokens, out);
  });
}

}  // namespace

void eval(const Moe& op, const Context& ctx) { run_layer(ctx, op, {}); }

// Runs the four operations on each chunk, with their intermediates appended to the inputs.
void eval(const MoeBlock& op, const Context& ctx) {
  const TensorView &x = ctx[op.x], &out = ctx.outputs[0];
  const int width = x.shape(-1), expert_count = get_output_dim(ctx, op.router),
            top_k = op.routing.top_k;
  for_each_chunk(x.size() / width, width + expert_count + 2 * top_k, [&](Range tokens) {
    const int row_dims[] = {tokens.count, width}, logit_dims[] = {tokens.count, expert_count},
              pair_dims[] = {tokens.count, top_k};
    const auto get_chunk = [&](const TensorView& tensor) {
      return TensorView{
          tensor.data + tokens.first * width * tensor.itemsize(), tensor.type, row_dims, {}};
    };
    std::vector<TensorView> inputs(ctx.inputs.begin(), ctx.inputs.end());
    std::vector<ScratchRows> scratch;
    const auto add_intermediate = [&](ScalarType type, std::span<const int> dims) {
      inputs.push_back({reinterpret_cast<char*>(scratch.emplace_back(ctx, dims[0], dims[1])[0]),
                        type,
                        dims,
                        {}});
      return Input{static_cast<int>(inputs.size()) - 1};
    };
    inputs.push_back(get_chunk(x));
    const Input chunk{static_cast<int>(inputs.size()) - 1},
        h = op.norm_weight ? add_intermediate(x.type, row_dims) : chunk,
        logits = add_intermediate(ScalarType::Float32, logit_dims),
        ids = add_intermediate(ScalarType::Int32, pair_dims),
        scores = add_intermediate(ScalarType::Float32, pair_dims);
    inputs.push_back(get_chunk(out));
    const auto get_context = [&](int first_output) {
      return Context{inputs, std::span(inputs).subspan(first_output), ctx.allocator, ctx.kernels};
    };
    if (op.norm_weight) eval(RmsNorm{chunk, op.norm_weight, op.eps}, get_context(h.index));
    eval(Linear{h, op.router}, get_context(logits.index));
    eval(Route{logits, op.router_bias, op.routing, {0}, {1}}, get_context(ids.index));
    run_layer(get_context(inputs.size() - 1),
              Moe{h, ids, scores, {}, op.shared_gate, op.experts, op.shared},
              ctx.find_floats(op.residual, tokens.first * width));
  });
}

void eval(const DownAccumulate& op, const Context& ctx) {
  const TensorView& out = ctx.outputs[0];
  const size_t input_dim = ctx[op.up_out].shape(-1), width = out.shape(-1);
  const size_t top_k = ctx[op.ids].shape(-1);
  for_each_chunk(out.size() / width, top_k * (input_dim + width), [&](Range tokens) {
    const Range pairs = tokens.to_pairs(top_k);
    const std::vector<int> slots = get_slots(ctx, op.ids, {}, op.down, pairs);
    const ScratchRows hidden(ctx, pairs.count, input_dim), outputs(ctx, pairs.count, width);
    for_each_row(pairs.count, input_dim, [&](size_t pair) {
      const size_t offset = (pairs.first + pair) * input_dim;
      ctx.kernels.activate_and_pack(op.activation, ctx.find_floats(op.gate_out, offset),
                                    get_float_pointer(ctx[op.up_out], offset), 0, input_dim,
                                    {hidden[pair], op.down.format, static_cast<int>(input_dim)});
    });
    project_pairs(ctx, op.down, TileSchedule(slots), hidden, get_output_rows(outputs));
    const RoutedPairs routed{outputs, slots, ctx[op.scores], tokens};
    for_each_row(tokens.count, top_k * width, [&](size_t t) {
      store_weighted_sum(ctx.kernels, out, tokens.first + t,
                         [&](const auto& add) { routed.add_terms(t, add); });
    });
  });
}

void eval(const Combine& op, const Context& ctx) {
  const TensorView& out = ctx.outputs[0];
  const size_t width = out.shape(-1), top_k = op.scores ? ctx[op.scores].shape(-1) : 1;
  for_each_row(out.size() / width, top_k * width, [&](size_t token) {
    const float gate_value = compute_shared_gate(ctx, op.x, op.shared_gate, token);
    store_weighted_sum(ctx.kernels, out, token, [&](const auto& add) {
      for (size_t pair = token * top_k; pair < (token + 1) * top_k; ++pair) {
        const int64_t id = op.ids ? load_integer(ctx[op.ids], pair) : 0;
        if (id < 0 || (op.bias && id >= ctx[op.bias].shape(0))) continue;
        const float score = op.scores ? load_float(ctx[op.scores], pair) : 1;
        add(get_float_pointer(ctx[op.pairs], pair * width), score);
        if (op.bias) add(get_float_pointer(ctx[op.bias], id * width), score);
      }
      if (op.shared) add(get_float_pointer(ctx[op.shared], token * width), gate_value);
    });
  });
}

}  // namespace moe_core::cpu
