#include <limits>

#include "fallback/fallback.h"
#include "fallback/graph_builder.h"
#include "ops/moe.h"

namespace mlx_moe {
namespace {

array compute_scores(const GraphBuilder& graph, const array& logits, Scoring scoring) {
  if (scoring == Scoring::Sigmoid) return mx::sigmoid(logits, graph.s);
  if (scoring == Scoring::Softmax) {
    const array max_logit = mx::stop_gradient(mx::max(logits, 1, true, graph.s), graph.s);
    return graph.normalize(mx::exp(mx::subtract(logits, max_logit, graph.s), graph.s), 1, 0);
  }
  // For very negative z, softplus is e^z, whose square root has an infinite gradient after
  // underflow.
  const array is_low = mx::less(logits, array(-20.0f), graph.s);
  const array high = graph.mask(mx::logical_not(is_low, graph.s), logits);
  return mx::where(is_low, mx::exp(graph.multiply(graph.mask(is_low, logits), 0.5f), graph.s),
                   mx::sqrt(mx::logaddexp(high, array(0.0f), graph.s), graph.s), graph.s);
}

// Maps NaN and -infinity to the lowest finite value, which still ranks above excluded experts.
array sanitize_keys(const GraphBuilder& graph, const array& keys) {
  const array lowest(std::numeric_limits<float>::lowest());
  return mx::where(mx::greater(keys, lowest, graph.s), keys, lowest, graph.s);
}

// The sort is stable, so ties go to the lowest index.
array argsort_descending(const GraphBuilder& graph, const array& keys) {
  return mx::argsort(mx::negative(keys, graph.s), 1, graph.s);
}

array select_top_k(const GraphBuilder& graph, const Route& op, const array& logits,
                   const array& scores) {
  const Route::Settings& settings = op.settings;
  array keys = op.ranks_logits() ? logits : scores;
  keys =
      sanitize_keys(graph, op.bias ? graph.add(keys, graph.to_float32(graph.in[op.bias])) : keys);
  if (op.limits_groups()) {
    const array grouped = mx::unflatten(keys, 1, {settings.groups, -1}, graph.s);
    const array group_scores =
        graph.sum(mx::topk(grouped, settings.sums_top_two ? 2 : 1, 2, graph.s), 2);
    const array ranks =
        mx::argsort(argsort_descending(graph, sanitize_keys(graph, group_scores)), 1, graph.s);
    const array is_kept = graph.to_column(mx::less(ranks, array(settings.top_groups), graph.s));
    const array excluded(-std::numeric_limits<float>::infinity());
    keys = mx::flatten(mx::where(is_kept, grouped, excluded, graph.s), 1, 2, graph.s);
  }
  return graph.slice(argsort_descending(graph, keys), 1, 0, settings.top_k);
}

}  // namespace

Arrays build_fallback(const Route& op, Inputs in, mx::Stream s) {
  const GraphBuilder graph{in, s};
  const array logits = graph.to_float32(in[op.logits]),
              all_scores = compute_scores(graph, logits, op.settings.scoring);
  const auto detach = [&](const array& a) { return mx::stop_gradient(a, s); };
  const OptionalArray bias = op.bias ? OptionalArray(detach(in[op.bias])) : std::nullopt;
  // The gradient must use the kernel's selection, which rounding can change in a near tie.
  const array ids = has_kernels(get_backend(s.device))
                        ? route(detach(in[op.logits]), bias, op.settings, s)[0]
                        : detach(select_top_k(graph, op, logits, all_scores));
  array scores = mx::take_along_axis(all_scores, ids, 1, s);
  if (op.settings.normalizes) scores = graph.normalize(scores, 1, Route::kSumEpsilon);
  return {ids, graph.multiply(scores, op.settings.scale)};
}

}  // namespace mlx_moe
