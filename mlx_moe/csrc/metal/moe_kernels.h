// One function for each kernel in metal/moe/, whose comments define the operands.
#pragma once

#include "metal/kernel.h"

namespace mlx_moe::metal {

// Rows `values * row_scales * global_scale[slot] + bias[slot]`. Kernels apply the optional parts as
// they load the rows, which saves a pass over them.
struct MatmulOutput {
  OptionalArray values = {}, row_scales = {}, global_scale = {}, bias = {};
};

// Either ids and scores, or logits from which the one-token kernels select the experts.
struct Pairs {
  int token_count, top_k;
  OptionalArray ids = {}, scores = {}, slot_map = {}, logits = {}, logit_bias = {};
  Route::Settings settings = {};
};

// Without sorting, as for a linear layer, all are absent.
struct SortedPairs {
  OptionalArray x_rows = {}, slots = {}, tile_sizes = {}, positions = {};
};

// `activation(gate(x), up(x))`, or `up(x)`.
struct Mlp {
  std::optional<ProjectionInputs> gate;
  ProjectionInputs up;
  std::optional<Activation> activation = {};
};

inline Mlp get_mlp(const ExpertsInputs& e) { return {e.gate, e.up, e.activation}; }

// The outputs of moe_gate_up_gemv.
struct Hidden {
  array routed;
  OptionalArray shared = {}, shared_gate = {};
};

// The terms of a layer's output besides the routed experts'. `x` is the input of `shared_gate`.
struct Addends {
  MatmulOutput shared = {};
  OptionalArray x = {}, shared_gate = {}, residual = {};
};

// With logits, also sets the ids and scores of `pairs`.
Hidden run_gate_up_gemv(const Context& c, const array& x, Pairs& pairs,
                        const ExpertsInputs& experts, const std::optional<ExpertsInputs>& shared,
                        Input shared_gate);

void run_down_gemv(const Context& c, const Hidden& hidden, const Pairs& pairs,
                   const ProjectionInputs& down, const ProjectionInputs* shared,
                   const OptionalArray& residual, array& out);

void run_grouped_gemv(const Context& c, const array& x, const SortedPairs& sorted, const Mlp& mlp,
                      int tile_size, array& out, const OptionalArray& residual = {},
                      float scale = 1);

// Writes the logits of one token, and returns an array whose first row is the normalized x.
array run_router_gemv(const Context& c, const MoeBlock& op, array& logits);

void run_rms_norm(const Context& c, const array& x, Input weight, float eps, array& out);

// Sets the ids and scores of `pairs`, unless they are allocated already.
void run_route(const Context& c, Pairs& pairs);

// Sorted position i reads row `pair / pairs_per_row` of the input.
SortedPairs run_sort_pairs(const Context& c, const Pairs& pairs, const ProjectionInputs& weights,
                           int pairs_per_row);

// Returns rows of `dtype`, with row scales if that is float16.
MatmulOutput run_activate(const Context& c, const MatmulOutput& gate, const MatmulOutput& up,
                          const std::optional<Activation>& activation, const SortedPairs& sorted,
                          mx::Dtype dtype);

// With `slots`, `ids` are the pairs' sorted positions.
void run_combine(const Context& c, const MatmulOutput& pairs, const OptionalArray& scores,
                 const OptionalArray& ids, const OptionalArray& slots, const Addends& addends,
                 array& out, float scale = 1);

}  // namespace mlx_moe::metal
