#include <cmath>

#include "metal/kernel.h"

namespace mlx_moe::metal {
namespace {

constexpr size_t kSimdgroups = 4;

static_assert(kHeadElementsPerLane * kSimdWidth == kMaxHeadSize);

}  // namespace

void encode(const ConvChain& op, const Context& c, Outputs out) {
  const array& x = c.in[op.x];
  const int channel_count = x.shape(-1), block_count = ceil_div(channel_count, op.key_dim);
  const ConvParameters p{.work_item_count = int64_t(x.size() / channel_count * block_count),
                         .token_count = x.shape(-2),
                         .channel_count = channel_count,
                         .tap_count = c.in[op.weight].shape(1),
                         .block_size = op.key_dim,
                         .block_count = block_count,
                         .normed_block_count = 2 * op.key_heads,
                         .eps = ConvChain::kEps};
  Kernel(c, "delta_conv", shaders::delta_conv)
      .bind(x, "kX")
      .bind(op.window, "kWindow")
      .bind(op.weight, "kWeight")
      .bind_output(out[op.out])
      .bind_output(out[op.windows])
      .dispatch_grid_stride(p, ceil_div(p.work_item_count, kSimdgroups), kSimdgroups);
}

// The norm reduces over a head. A separate dispatch lets the recurrence split a head across
// threadgroups.
void encode(const StateChain& op, const Context& c, Outputs out) {
  const array &k = c.in[op.k], &v = c.in[op.v];
  const int key_dim = k.shape(-1), value_dim = v.shape(-1);
  const size_t state_count = c.in[op.state].size() / (key_dim * value_dim);
  const RecurrenceParameters p{
      .work_item_count = int64_t(state_count * ceil_div(value_dim, kRowsPerSimdgroup)),
      .token_count = v.shape(-3),
      .head_count = v.shape(-2),
      .heads_per_key_head = v.shape(-2) / k.shape(-2),
      .value_dim = value_dim,
      .scale = 1 / std::sqrt(float(key_dim))};
  array recurrence_output = op.z ? make_scratch(c, v.shape()) : out[op.y];
  Kernel(c, "delta_recurrence", shaders::delta_recurrence)
      .set("kKeyDim", key_dim)
      .bind(op.q, "kQ")
      .bind(k, "kK")
      .bind(v, "kV")
      .bind(op.decay, "kDecay")
      .bind(op.beta, "kBeta")
      .bind(op.state, "kState")
      .bind_output(recurrence_output, "kOut")
      .bind_output(out[op.states])
      .dispatch_grid_stride(p, ceil_div(p.work_item_count, kSimdgroups), kSimdgroups);
  if (!op.z) return;
  const NormParameters norm{int64_t(v.size() / value_dim), value_dim, op.eps};
  Kernel(c, "delta_gated_norm", shaders::delta_gated_norm)
      .bind(recurrence_output)
      .bind(op.z, "kZ")
      .bind(op.norm_weight, "kNormWeight")
      .bind_output(out[op.y])
      .dispatch_grid_stride(norm, ceil_div(norm.row_count, kSimdgroups), kSimdgroups);
}

void encode(const Rollback& op, const Context& c, array& out) {
  const array& keep = c.in[op.keep];
  const int64_t state_size = out.size() / keep.size(),
                block_count = ceil_div(state_size, kCopyBlockSize);
  const RollbackParameters p{int64_t(keep.size()) * block_count, block_count, state_size,
                             c.in[op.snapshots].shape(keep.ndim())};
  Kernel(c, "delta_rollback", shaders::delta_rollback)
      .set("kBytes", out.itemsize())
      .bind(op.initial)
      .bind(op.snapshots)
      .bind(keep, "kKeep")
      .bind_output(out)
      .dispatch_grid_stride(p, p.work_item_count, kSimdgroups);
}

}  // namespace mlx_moe::metal
