// The expert ops, composed of the kernels of the path that each call takes.
#include <numeric>

#include "fallback/graph_builder.h"
#include "metal/moe_kernels.h"

namespace mlx_moe::metal {
namespace {

int count_rows(const array& a) {
  return std::reduce(a.shape().begin(), a.shape().end() - 1, 1, std::multiplies());
}

size_t get_max_dim(Inputs in, const ProjectionInputs& p) {
  return std::max(get_output_dim(in, p), get_input_dim(in, p));
}

Pairs get_pairs(Inputs in, Input ids, Input scores, Input slot_map = {}) {
  return {count_rows(in[ids]), in[ids].shape(-1), in[ids], in.find(scores), in.find(slot_map)};
}

Path select_layer_path(Inputs in, const Pairs& pairs, const ProjectionInputs& weights,
                       const std::optional<ExpertsInputs>& shared = {}, bool routes = false) {
  const size_t width = std::max(get_max_dim(in, weights), shared ? get_max_dim(in, shared->up) : 0);
  const int id_count = pairs.slot_map ? pairs.slot_map->shape(0) : get_expert_count(in, weights);
  const Path path = select_path(pairs.token_count, pairs.top_k, id_count, width, routes);
  // MLX has no fp8 GEMM, so the sorted path decodes every slot, to about 8 bytes per weight.
  constexpr size_t kMaxCodeBytes = 1 << 28;
  const bool is_too_large =
      weights.format.mode == FormatMode::Fp8 && in[weights.weight].nbytes() > kMaxCodeBytes;
  return path == Path::Sorted && is_too_large ? Path::Grouped : path;
}

Path select_linear_path(Inputs in, const array& x, const ProjectionInputs& p) {
  return select_layer_path(in, {count_rows(x), 1}, p);
}

// A shapeless function that was traced with few tokens cannot call MLX's GEMM.
Path restrict_path(const Context& c, Path path) {
  return path == Path::Sorted && !c.is_lazy ? Path::Grouped : path;
}

// The dtype of the rows that MLX's GEMM multiplies. It is that of x, since MLX would otherwise cast
// every expert's scales. Without its global scale, nvfp4 could overflow float16.
mx::Dtype get_gemm_dtype(mx::Dtype x, const Mlp& mlp) {
  const bool has_global_scale = mlp.up.global_scale || (mlp.gate && mlp.gate->global_scale);
  return x == mx::float16 && has_global_scale ? mx::float32 : x;
}

// Leaves the bias and nvfp4's global scale to the next kernel.
MatmulOutput run_gemm(const Context& c, const MatmulOutput& x, ProjectionInputs p,
                      const OptionalArray& slots) {
  MatmulOutput out{{}, x.row_scales, c.in.find(p.global_scale), c.in.find(p.bias)};
  p.global_scale = p.bias = {};
  const GraphBuilder graph{c.in, c.stream};
  if (c.stream.device == mx::Device::gpu) {
    out.values = graph.project(*x.values, p, slots, true);
  } else {  // For the emulator: MLX's CPU GEMM would also accumulate in 16 bits.
    const array values = graph.project(graph.to_float32(*x.values), p, slots, true);
    out.values = mx::astype(values, x.values->dtype(), c.stream);
  }
  return out;
}

// The grouped or sorted form of an MLP's stages, whose outputs are in the order of `sorted`.
struct MlpStages {
  const Context& c;
  Path path;
  SortedPairs sorted;
  int row_count;

  SortedPairs get_slots() const { return {{}, sorted.slots, sorted.tile_sizes}; }

  MatmulOutput apply_gemv(const array& x, const SortedPairs& order, const Mlp& mlp) const {
    array out = make_scratch(c, {row_count, get_output_dim(c.in, mlp.up)});
    run_grouped_gemv(c, x, order, mlp, kTokensPerSimdgroup, out);
    return {out};
  }

  MatmulOutput apply_down(const MatmulOutput& hidden, const ProjectionInputs& down) const {
    return path == Path::Sorted ? run_gemm(c, hidden, down, sorted.slots)
                                : apply_gemv(*hidden.values, get_slots(), {{}, down});
  }

  MatmulOutput apply_experts(const array& x, const ExpertsInputs& e) const {
    if (path != Path::Sorted) return apply_down(apply_gemv(x, sorted, get_mlp(e)), e.down);
    MatmulOutput rows{x}, gate;
    if (sorted.x_rows || x.dtype() == mx::float16)
      rows = run_activate(c, {}, rows, {}, {sorted.x_rows}, get_gemm_dtype(x.dtype(), get_mlp(e)));
    if (e.gate) gate = run_gemm(c, rows, *e.gate, sorted.slots);
    return apply_down(run_activate(c, gate, run_gemm(c, rows, e.up, sorted.slots), e.activation,
                                   get_slots(), get_gemm_dtype(x.dtype(), {{}, e.down})),
                      e.down);
  }
};

// Moe and MoeBlock both provide `experts`, `shared` and `shared_gate`.
void run_layer(const auto& op, const Context& c, Path path, const array& x, Pairs pairs,
               const OptionalArray& residual, array& out) {
  if (path == Path::Gemv) {
    const Hidden hidden = run_gate_up_gemv(c, x, pairs, op.experts, op.shared, op.shared_gate);
    const ProjectionInputs* shared = op.shared ? &op.shared->down : nullptr;
    return run_down_gemv(c, hidden, pairs, op.experts.down, shared, residual, out);
  }
  const SortedPairs sorted = run_sort_pairs(c, pairs, op.experts.up, pairs.top_k);
  const MlpStages routed{c, path, sorted, pairs.token_count * pairs.top_k};
  Addends addends{{}, x, c.in.find(op.shared_gate), residual};
  if (op.shared)
    addends.shared = MlpStages{c, path, {}, pairs.token_count}.apply_experts(x, *op.shared);
  run_combine(c, routed.apply_experts(x, op.experts), pairs.scores, sorted.positions, sorted.slots,
              addends, out);
}

array normalize_input(const Context& c, const array& x, Input weight, float eps) {
  if (!weight) return x;
  array out = make_scratch(c, x.shape(), x.dtype());
  run_rms_norm(c, x, weight, eps, out);
  return out;
}

void run_linear(const Context& c, Path path, const array& x, const ProjectionInputs& p, array& out,
                const OptionalArray& residual = {}, float scale = 1) {
  if (path != Path::Sorted) {
    const int tile_size = path == Path::Gemv ? 1 : kTokensPerSimdgroup;
    return run_grouped_gemv(c, x, {}, {{}, p}, tile_size, out, residual, scale);
  }
  // The GEMM's output has the dtype of its rows, which must provide the result's precision.
  const mx::Dtype dtype =
      out.dtype() == x.dtype() ? get_gemm_dtype(x.dtype(), {{}, p}) : mx::float32;
  const MatmulOutput rows = dtype == mx::float16 && scale != 1
                                ? run_activate(c, {}, {x}, {}, {}, dtype)
                                : MatmulOutput{mx::astype(x, dtype, c.stream)};
  const MatmulOutput y = run_gemm(c, rows, p, std::nullopt);
  if (y.global_scale || y.bias || residual || scale != 1) {
    return run_combine(c, y, {}, {}, {}, {.residual = residual}, out, scale);
  }
  out = mx::astype(*y.values, out.dtype(), c.stream);
}

}  // namespace

Path select_path(size_t token_count, size_t top_k, size_t expert_count, size_t width, bool routes) {
  // MLX's gather_qmm also needs these to multiply the tokens of an expert together.
  constexpr size_t kMinPairsPerExpert = 4, kMinTokens = 16;
  constexpr size_t kMaxElements = 1 << 25;  // Only the sorted path splits a call into chunks.
  if ((token_count >= kMinTokens && token_count * top_k >= kMinPairsPerExpert * expert_count) ||
      token_count * std::max<size_t>(top_k, 1) * width > kMaxElements) {
    return Path::Sorted;
  }
  const bool fits = top_k <= kMaxGemvPairs && (!routes || expert_count <= kMaxGemvExperts);
  return token_count == 1 && fits ? Path::Gemv : Path::Grouped;
}

bool should_sort(const Moe& op, Inputs in) {
  const Pairs pairs = get_pairs(in, op.ids, op.scores, op.slot_map);
  return select_layer_path(in, pairs, op.experts.up, op.shared) == Path::Sorted;
}

bool should_sort(const MoeBlock& op, Inputs in) {
  const Pairs pairs{count_rows(in[op.x]), op.routing.top_k};
  return select_linear_path(in, in[op.x], op.router) == Path::Sorted ||
         select_layer_path(in, pairs, op.experts.up, op.shared) == Path::Sorted;
}

bool should_sort(const DownAccumulate& op, Inputs in) {
  return select_layer_path(in, get_pairs(in, op.ids, op.scores), op.down) == Path::Sorted;
}

bool should_sort(const Linear& op, Inputs in) {
  return select_linear_path(in, in[op.x], op.projection) == Path::Sorted;
}

void encode(const Moe& op, const Context& c, array& out) {
  const Pairs pairs = get_pairs(c.in, op.ids, op.scores, op.slot_map);
  const Path path = restrict_path(c, select_layer_path(c.in, pairs, op.experts.up, op.shared));
  run_layer(op, c, path, c.in[op.x], pairs, {}, out);
}

void encode(const MoeBlock& op, const Context& c, array& out) {
  array x = c.in[op.x];
  Pairs pairs{count_rows(x), op.routing.top_k};
  pairs.logits = make_scratch(c, {pairs.token_count, get_output_dim(c.in, op.router)});
  pairs.logit_bias = c.in.find(op.router_bias);
  pairs.settings = op.routing;
  const Path path =
      restrict_path(c, select_layer_path(c.in, pairs, op.experts.up, op.shared, true));
  if (path == Path::Gemv && op.norm_weight) {
    x = run_router_gemv(c, op, *pairs.logits);
  } else {
    x = normalize_input(c, x, op.norm_weight, op.eps);
    const Path router_path = restrict_path(c, select_linear_path(c.in, x, op.router));
    run_linear(c, path == Path::Gemv ? path : std::max(router_path, Path::Grouped), x, op.router,
               *pairs.logits);
  }
  if (path != Path::Gemv) run_route(c, pairs);
  run_layer(op, c, path, x, pairs, c.in.find(op.residual), out);
}

void encode(const DownAccumulate& op, const Context& c, array& out) {
  const Pairs pairs = get_pairs(c.in, op.ids, op.scores);
  const Path path = restrict_path(c, select_layer_path(c.in, pairs, op.down));
  const SortedPairs sorted =
      path == Path::Gemv ? SortedPairs{} : run_sort_pairs(c, pairs, op.down, 1);
  const array& up = c.in[op.up_out];
  const MatmulOutput hidden =
      run_activate(c, {c.in.find(op.gate_out)}, {up}, op.activation, {sorted.x_rows},
                   path == Path::Sorted ? get_gemm_dtype(up.dtype(), {{}, op.down}) : mx::float32);
  if (path == Path::Gemv)
    return run_down_gemv(c, {*hidden.values}, pairs, op.down, nullptr, {}, out);
  const MlpStages stages{c, path, sorted, pairs.token_count * pairs.top_k};
  run_combine(c, stages.apply_down(hidden, op.down), pairs.scores, sorted.positions, sorted.slots,
              {}, out);
}

void encode(const Linear& op, const Context& c, array& out) {
  const array x = normalize_input(c, c.in[op.x], op.norm_weight, op.eps);
  run_linear(c, restrict_path(c, select_linear_path(c.in, x, op.projection)), x, op.projection, out,
             c.in.find(op.residual), op.scale);
}

void encode(const RmsNorm& op, const Context& c, array& out) {
  run_rms_norm(c, c.in[op.x], op.weight, op.eps, out);
}

void encode(const Combine& op, const Context& c, array& out) {
  const Inputs in = c.in;
  run_combine(c, {.values = in[op.pairs], .bias = in.find(op.bias)}, in.find(op.scores),
              in.find(op.ids), {}, {{in.find(op.shared)}, in.find(op.x), in.find(op.shared_gate)},
              out);
}

void encode(const Route& op, const Context& c, Outputs out) {
  Pairs pairs{0,          0, out[op.ids], out[op.scores], {}, c.in[op.logits], c.in.find(op.bias),
              op.settings};
  run_route(c, pairs);
}

}  // namespace mlx_moe::metal
