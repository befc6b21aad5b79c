#include "metal/moe_kernels.h"

#include <limits>

namespace mlx_moe::metal {
namespace {

static_assert(kMaxExperts == Route::kMaxExperts && kMaxGroups == Route::kMaxGroups);

// Threadgroups of independent simdgroups are small, so that they spread evenly over the cores.
constexpr size_t kGemvSimdgroups = 4;

// metal/moe/layer.metal numbers the activations as Activation::Kind does, and the identity as -1.
void set_activation(Kernel& kernel, const std::optional<Activation>& a, bool is_gated) {
  kernel.set("kActivation", a ? int(a->kind) : -1).set("kGated", is_gated);
}

ActivationParameters get_parameters(const std::optional<Activation>& a) {
  if (!a) return {std::numeric_limits<float>::infinity(), 0, 0};
  return {a->limit, a->alpha, a->up_offset};
}

MlpShape bind_mlp(Kernel& kernel, Inputs in, const char* name, const Mlp& mlp) {
  const ProjectionInputs gate = mlp.gate.value_or(mlp.up);
  kernel.begin_struct(name).bind_matrix("Gate", gate).bind_matrix("Up", mlp.up);
  set_activation(kernel, mlp.activation, mlp.gate.has_value());
  kernel.end_struct();
  return {get_matrix_shape(in, gate), get_matrix_shape(in, mlp.up), get_parameters(mlp.activation)};
}

void bind_matmul_output(Kernel& kernel, const char* name, const MatmulOutput& m) {
  kernel.begin_struct(name).bind(m.values, "kValues").bind(m.row_scales, "kRowScale");
  kernel.bind(m.global_scale, "kGlobalScale").bind(m.bias, "kBias").end_struct();
}

RoutingShape get_routing_shape(Inputs in, const Pairs& pairs, const ProjectionInputs& weights,
                               int top_k) {
  const int slot_count = get_expert_count(in, weights);
  return {pairs.slot_map ? pairs.slot_map->shape(0) : slot_count, slot_count,
          pairs.token_count * pairs.top_k, top_k};
}

RouteParameters get_route_parameters(const Pairs& pairs) {
  if (!pairs.logits) return {};
  const Route::Settings& s = pairs.settings;
  const int expert_count = pairs.logits->shape(-1);
  return {.token_count = int64_t(pairs.logits->size() / expert_count),
          .expert_count = expert_count,
          .top_k = s.top_k,
          .scoring = int(s.scoring),
          .groups = s.groups,
          .top_groups = s.top_groups,
          .sums_top_two = s.sums_top_two,
          .ranks_logits = Route{{}, {pairs.logit_bias ? 0 : -1}, s, {}, {}}.ranks_logits(),
          .normalizes = s.normalizes,
          .sum_epsilon = Route::kSumEpsilon,
          .scale = s.scale};
}

void allocate_routing(const Context& c, Pairs& pairs) {
  pairs.ids = make_scratch(c, {pairs.token_count, pairs.top_k}, mx::int32);
  pairs.scores = make_scratch(c, {pairs.token_count, pairs.top_k});
}

size_t count_row_tiles(const MatrixShape& shape) {
  return ceil_div(shape.row_count, kRowsPerSimdgroup);
}

}  // namespace

Hidden run_gate_up_gemv(const Context& c, const array& x, Pairs& pairs,
                        const ExpertsInputs& experts, const std::optional<ExpertsInputs>& shared,
                        Input shared_gate) {
  Kernel kernel(c, "moe_gate_up_gemv", shaders::moe_gate_up_gemv, shaders::moe_routing);
  kernel.bind(x, "kX").set_type("kId", pairs.ids).set_type("kSlot", pairs.slot_map);
  kernel.set_type("kLogits", pairs.logits).set_type("kRouteBias", pairs.logit_bias);
  kernel.bind(pairs.logits ? pairs.logits : pairs.ids);
  kernel.bind(pairs.logits ? pairs.logit_bias : pairs.slot_map);
  kernel.bind(shared_gate, "kSharedGate").set("kHasShared", shared.has_value());
  const GateUpParameters p{get_routing_shape(c.in, pairs, experts.up, pairs.top_k),
                           bind_mlp(kernel, c.in, "Routed", get_mlp(experts)),
                           bind_mlp(kernel, c.in, "Shared", get_mlp(shared.value_or(experts))),
                           get_route_parameters(pairs)};
  Hidden hidden{make_scratch(c, {pairs.top_k, p.routed.up.row_count})};
  if (shared) hidden.shared = make_scratch(c, {p.shared.up.row_count});
  if (shared_gate) hidden.shared_gate = make_scratch(c, {1});
  kernel.bind_output(hidden.routed).bind_output(hidden.shared).bind_output(hidden.shared_gate);
  if (pairs.logits) {
    allocate_routing(c, pairs);
    kernel.bind_output(pairs.ids).bind_output(pairs.scores);
  } else {
    kernel.bind(std::nullopt).bind(std::nullopt);
  }
  const auto count_blocks = [](const MlpShape& mlp) {
    return ceil_div(count_row_tiles(mlp.up), kGemvSimdgroups);
  };
  kernel.dispatch(p,
                  1 + pairs.top_k * count_blocks(p.routed) + (shared ? count_blocks(p.shared) : 0),
                  kGemvSimdgroups);
  return hidden;
}

// Without scores, each pair is a token with top_k = 1.
void run_down_gemv(const Context& c, const Hidden& hidden, const Pairs& pairs,
                   const ProjectionInputs& down, const ProjectionInputs* shared,
                   const OptionalArray& residual, array& out) {
  const int top_k = pairs.scores ? pairs.top_k : 1;
  const DownParameters p{get_routing_shape(c.in, pairs, down, top_k), get_matrix_shape(c.in, down),
                         get_matrix_shape(c.in, shared ? *shared : down)};
  // A pipeline allows at least 384 threads, whatever its registers. Beyond that, use the smallest
  // simdgroup count that minimizes the number of rounds.
  const size_t gemv_count = std::max(1, top_k + (shared != nullptr));
  const size_t round_count = ceil_div(gemv_count, 384 / kSimdWidth);
  Kernel(c, "moe_down_gemv", shaders::moe_down_gemv)
      .set("kHasShared", shared != nullptr)
      .set("kHasOneRound", round_count == 1)
      .bind(hidden.routed)
      .bind(pairs.ids, "kId")
      .bind(pairs.slot_map, "kSlot")
      .bind(pairs.scores, "kScore")
      .bind(hidden.shared)
      .bind(hidden.shared_gate, "kSharedGate")
      .bind(residual, "kResidual")
      .bind_matrix("Routed", down)
      .bind_matrix("Shared", shared ? *shared : down)
      .bind_output(out, "kOut")
      .dispatch(p, out.size() / out.shape(-1) * count_row_tiles(p.routed),
                ceil_div(gemv_count, round_count));
}

void run_grouped_gemv(const Context& c, const array& x, const SortedPairs& sorted, const Mlp& mlp,
                      int tile_size, array& out, const OptionalArray& residual, float scale) {
  if (x.nbytes() >> 32) {
    throw std::invalid_argument(
        "[mlx_moe] Too many tokens for a function compiled with shapeless=True: a matmul's input "
        "exceeds 4 GiB.");
  }
  Kernel kernel(c, "moe_grouped_gemv", shaders::moe_grouped_gemv);
  kernel.set("kTileSize", tile_size).bind(x, "kX").bind(sorted.x_rows, "kXRow");
  kernel.bind(sorted.slots, "kSlot").bind(sorted.tile_sizes).bind(residual, "kResidual");
  const GroupedParameters p{bind_mlp(kernel, c.in, "Mlp", mlp), int(out.size() / out.shape(-1)),
                            scale};
  const size_t tile_count = sorted.slots ? p.input_count : ceil_div(p.input_count, tile_size);
  kernel.bind_output(out, "kOut")
      .dispatch(p, ceil_div(tile_count * count_row_tiles(p.mlp.up), kGemvSimdgroups),
                kGemvSimdgroups);
}

array run_router_gemv(const Context& c, const MoeBlock& op, array& logits) {
  const array& x = c.in[op.x];
  const RouterParameters p{get_matrix_shape(c.in, op.router), op.eps};
  const int threadgroup_count = ceil_div(count_row_tiles(p.router), kGemvSimdgroups);
  array normed = make_scratch(c, {threadgroup_count, x.shape(-1)}, x.dtype());
  Kernel(c, "moe_router_gemv", shaders::moe_router_gemv)
      .bind(x, "kX")
      .bind(op.norm_weight, "kNormWeight")
      .bind_matrix("Router", op.router)
      .bind_output(normed)
      .bind_output(logits)
      .dispatch(p, threadgroup_count, kGemvSimdgroups);
  return normed;
}

void run_rms_norm(const Context& c, const array& x, Input weight, float eps, array& out) {
  const NormParameters p{int64_t(x.size() / x.shape(-1)), x.shape(-1), eps};
  // Every simdgroup reads the whole row, so more than one pays only if the GPU would be idle.
  const size_t simdgroup_count = p.row_count < 64 ? get_row_simdgroup_count(p.width) : 1;
  Kernel(c, "moe_rms_norm", shaders::moe_rms_norm)
      .bind(x, "kX")
      .bind(weight, "kNormWeight")
      .bind_output(out)
      .dispatch_grid_stride(p, p.row_count, simdgroup_count);
}

void run_route(const Context& c, Pairs& pairs) {
  if (!pairs.ids) allocate_routing(c, pairs);
  const RouteParameters p = get_route_parameters(pairs);
  Kernel(c, "moe_route", shaders::moe_route, shaders::moe_routing)
      .bind(pairs.logits, "kLogits")
      .bind(pairs.logit_bias, "kRouteBias")
      .bind_output(pairs.ids)
      .bind_output(pairs.scores)
      .dispatch_grid_stride(p, p.token_count, 1);
}

SortedPairs run_sort_pairs(const Context& c, const Pairs& pairs, const ProjectionInputs& weights,
                           int pairs_per_row) {
  const RoutingShape p = get_routing_shape(c.in, pairs, weights, pairs_per_row);
  const auto make_indices = [&] { return make_scratch(c, {p.pair_count}, mx::uint32); };
  SortedPairs sorted{make_indices(), make_indices(), make_indices(),
                     make_scratch(c, {p.pair_count}, mx::int32)};
  Kernel(c, "moe_sort_pairs", shaders::moe_sort_pairs)
      .bind(pairs.ids, "kId")
      .bind(pairs.slot_map, "kSlot")
      .bind_output(sorted.x_rows)
      .bind_output(sorted.slots)
      .bind_output(sorted.tile_sizes)
      .bind_output(sorted.positions)
      .dispatch(p, p.slot_count + 1, get_row_simdgroup_count(p.pair_count));
  return sorted;
}

MatmulOutput run_activate(const Context& c, const MatmulOutput& gate, const MatmulOutput& up,
                          const std::optional<Activation>& activation, const SortedPairs& sorted,
                          mx::Dtype dtype) {
  const int width = up.values->shape(-1);
  const int row_count = sorted.x_rows ? sorted.x_rows->size() : up.values->size() / width;
  MatmulOutput out{make_scratch(c, {row_count, width}, dtype)};
  if (dtype == mx::float16) out.row_scales = make_scratch(c, {row_count});
  Kernel kernel(c, "moe_activate", shaders::moe_activate);
  bind_matmul_output(kernel, "Gate", gate);
  bind_matmul_output(kernel, "Up", up);
  set_activation(kernel, activation, gate.values.has_value());
  kernel.bind(sorted.x_rows, "kRow").bind(sorted.slots, "kSlot").bind_output(*out.values, "kOut");
  kernel.bind_output(out.row_scales).set_type("kRowScale", out.row_scales);
  kernel.dispatch(ActivateParameters{get_parameters(activation), width}, row_count,
                  get_row_simdgroup_count(width));
  return out;
}

void run_combine(const Context& c, const MatmulOutput& pairs, const OptionalArray& scores,
                 const OptionalArray& ids, const OptionalArray& slots, const Addends& addends,
                 array& out, float scale) {
  const int width = out.shape(-1);
  const CombineParameters p{
      pairs.bias && !slots ? pairs.bias->shape(0) : std::numeric_limits<int64_t>::max(),
      int64_t(out.size() / width), scores ? scores->shape(-1) : 1, width, scale};
  Kernel kernel(c, "moe_combine", shaders::moe_combine);
  bind_matmul_output(kernel, "Pairs", pairs);
  kernel.bind(scores, "kScore").bind(ids, "kId").bind(slots, "kSlot");
  bind_matmul_output(kernel, "Shared", addends.shared);
  kernel.bind(addends.shared_gate ? addends.x : std::nullopt, "kX");
  kernel.bind(addends.shared_gate, "kSharedGate").bind(addends.residual, "kResidual");
  kernel.bind_output(out, "kOut")
      .dispatch_grid_stride(p, p.token_count, get_row_simdgroup_count(width));
}

}  // namespace mlx_moe::metal
