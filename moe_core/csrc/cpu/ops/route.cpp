#include <limits>

#include "cpu/eval.h"
#include "cpu/token_loops.h"

namespace moe_core::cpu {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kExcluded = -std::numeric_limits<float>::infinity();

// Maps NaN and -infinity to kLowest, which still ranks above kExcluded.
float sanitize_key(float key) { return key > kLowest ? key : kLowest; }

// Writes the indices of the `k` largest keys in descending order. Ties go to the lowest index.
void select_top_k(const float* keys, int count, int k, int* top_indices) {
  int selected_count = 0;
  float threshold = kExcluded;
  for (int i = 0; i < count; ++i) {
    if (keys[i] <= threshold) continue;
    int position = selected_count < k ? selected_count++ : k - 1;
    for (; position > 0 && keys[top_indices[position - 1]] < keys[i]; --position)
      top_indices[position] = top_indices[position - 1];
    top_indices[position] = i;
    if (selected_count == k) threshold = keys[top_indices[k - 1]];
  }
}

void exclude_groups(const Route::Settings& settings, float* keys, int expert_count) {
  const int group_size = expert_count / settings.groups;
  float group_scores[Route::kMaxGroups];
  for (int group = 0; group < settings.groups; ++group) {
    float first = kLowest, second = kLowest;
    for (int i = group * group_size; i < (group + 1) * group_size; ++i) {
      second = std::max(second, std::min(first, keys[i]));
      first = std::max(first, keys[i]);
    }
    group_scores[group] = sanitize_key(settings.sums_top_two ? first + second : first);
  }
  int order[Route::kMaxGroups];
  select_top_k(group_scores, settings.groups, settings.groups, order);
  for (int rank = settings.top_groups; rank < settings.groups; ++rank) {
    std::fill_n(keys + order[rank] * group_size, group_size, kExcluded);
  }
}

}  // namespace

void eval(const Route& op, const Context& ctx) {
  constexpr int kWorkPerLogit = 8;
  const Route::Settings& settings = op.settings;
  const int expert_count = ctx[op.logits].shape(-1), top_k = settings.top_k;
  for_each_row(
      ctx[op.logits].size() / expert_count, kWorkPerLogit * expert_count, [&](size_t token) {
        alignas(64) float all_scores[Route::kMaxExperts], keys[Route::kMaxExperts];
        const FloatPointer logits = get_float_pointer(ctx[op.logits], token * expert_count);
        ctx.kernels.compute_scores(settings.scoring, logits, expert_count, all_scores);
        ctx.kernels.load_row(op.ranks_logits() ? logits : get_float_pointer(all_scores),
                             expert_count, keys);
        if (op.bias)
          ctx.kernels.add_scaled(get_float_pointer(ctx[op.bias], 0), 1, expert_count, keys);
        std::transform(keys, keys + expert_count, keys, sanitize_key);
        if (op.limits_groups()) exclude_groups(settings, keys, expert_count);

        int ids[Route::kMaxExperts];
        select_top_k(keys, expert_count, top_k, ids);
        float sum = 0;
        for (int i = 0; i < top_k; ++i) sum += all_scores[ids[i]];
        const float divisor = settings.normalizes ? sum + Route::kSumEpsilon : 1;
        for (int i = 0; i < top_k; ++i) {
          keys[i] = all_scores[ids[i]] / divisor * settings.scale;
          store_integer(ctx[op.ids], token * top_k + i, ids[i]);
        }
        store_floats(ctx.kernels, keys, top_k, ctx[op.scores], token * top_k);
      });
}

}  // namespace moe_core::cpu
