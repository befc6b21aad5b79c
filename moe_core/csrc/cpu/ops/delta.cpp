// Each token reads the state that the previous token stored, so a multi-token call is bitwise
// identical to a sequence of single-token calls.
#include <cmath>
#include <cstring>

#include "cpu/eval.h"
#include "cpu/thread_pool.h"
#include "cpu/token_loops.h"

namespace moe_core::cpu {
namespace {

using HeadRow = float[kMaxHeadSize];

// Convolves channels [first, first + count) of one sequence.
void convolve_channels(const Context& ctx, const ConvChain& op, size_t sequence, int first,
                       int count) {
  constexpr int kMaxTaps = ConvChain::kMaxTaps;
  const size_t token_count = ctx[op.x].shape(-2), channel_count = ctx[op.x].shape(-1);
  const int tap_count = ctx[op.weight].shape(1), window_size = tap_count - 1;
  const bool has_snapshots = ctx[op.windows].ndim() > ctx[op.window].ndim();
  alignas(64) float by_channel[kMaxHeadSize * kMaxTaps];
  alignas(64) HeadRow by_tap[kMaxTaps], history[kMaxTaps], row;
  float *weights[kMaxTaps], *inputs[kMaxTaps];
  ctx.kernels.load_row(get_float_pointer(ctx[op.weight], first * tap_count), count * tap_count,
                       by_channel);
  for (int tap = 0; tap < tap_count; ++tap) {
    weights[tap] = by_tap[tap];
    inputs[tap] = history[tap];
    for (int c = 0; c < count; ++c) by_tap[tap][c] = by_channel[c * tap_count + tap];
    for (int c = count; c % kRowMultiple; ++c) by_tap[tap][c] = 0;
  }
  for (int tap = 0; tap < window_size; ++tap) {
    ctx.kernels.load_row(
        get_float_pointer(ctx[op.window], (sequence * window_size + tap) * channel_count + first),
        count, inputs[tap]);
  }
  for (size_t token = sequence * token_count; token < (sequence + 1) * token_count; ++token) {
    ctx.kernels.load_row(get_float_pointer(ctx[op.x], token * channel_count + first), count,
                         inputs[window_size]);
    ctx.kernels.convolve_row(inputs, weights, tap_count, count, row);
    if (first < 2 * op.key_heads * op.key_dim) {
      const float sum_squares =
          ctx.kernels.dot(get_float_pointer(row), get_float_pointer(row), count);
      ctx.kernels.scale_row(row, count, 1 / std::sqrt(sum_squares + ConvChain::kEps), {}, {});
    }
    store_floats(ctx.kernels, row, count, ctx[op.out], token * channel_count + first);
    std::rotate(inputs, inputs + 1, inputs + tap_count);
    if (!has_snapshots && token + 1 < (sequence + 1) * token_count) continue;
    for (int tap = 0; tap < window_size; ++tap) {
      store_floats(
          ctx.kernels, inputs[tap], count, ctx[op.windows],
          ((has_snapshots ? token : sequence) * window_size + tap) * channel_count + first);
    }
  }
}

void run_head_recurrence(const Context& ctx, const StateChain& op, size_t sequence, size_t head) {
  const int key_dim = ctx[op.k].shape(-1), value_dim = ctx[op.v].shape(-1);
  const size_t token_count = ctx[op.v].shape(-3), head_count = ctx[op.v].shape(-2);
  const size_t heads_per_key_head = head_count / ctx[op.k].shape(-2),
               state_size = key_dim * value_dim;
  const TensorView& states = ctx[op.states];
  const bool has_snapshots = states.ndim() > ctx[op.state].ndim();
  alignas(64) HeadRow q, k, v, row = {};
  FloatPointer state =
      get_float_pointer(ctx[op.state], (sequence * head_count + head) * state_size);
  for (size_t token = sequence * token_count; token < (sequence + 1) * token_count; ++token) {
    const size_t head_index = token * head_count + head;
    ctx.kernels.load_row(get_float_pointer(ctx[op.q], head_index / heads_per_key_head * key_dim),
                         key_dim, q);
    ctx.kernels.load_row(get_float_pointer(ctx[op.k], head_index / heads_per_key_head * key_dim),
                         key_dim, k);
    ctx.kernels.load_row(get_float_pointer(ctx[op.v], head_index * value_dim), value_dim, v);
    const size_t state_index = has_snapshots ? head_index : sequence * head_count + head;
    char* next = states.data + state_index * state_size * states.itemsize();
    ctx.kernels.update_state(
        {q, k, v, load_float(ctx[op.decay], head_index), load_float(ctx[op.beta], head_index),
         key_dim, value_dim, state, next},
        row);
    state.data = next;
    ctx.kernels.scale_row(row, value_dim, 1 / std::sqrt(float(key_dim)), {}, {});
    if (op.z) {
      const float mean_square =
          ctx.kernels.dot(get_float_pointer(row), get_float_pointer(row), value_dim) / value_dim;
      ctx.kernels.scale_row(row, value_dim, 1 / std::sqrt(mean_square + op.eps),
                            get_float_pointer(ctx[op.norm_weight], 0),
                            get_float_pointer(ctx[op.z], head_index * value_dim));
    }
    store_floats(ctx.kernels, row, value_dim, ctx[op.y], head_index * value_dim);
  }
}

}  // namespace

void eval(const ConvChain& op, const Context& ctx) {
  const int channel_count = ctx[op.x].shape(-1), tap_count = ctx[op.weight].shape(1);
  const size_t token_count = ctx[op.x].shape(-2),
               block_count = (channel_count + op.key_dim - 1) / op.key_dim;
  const size_t sequence_count = ctx[op.x].size() / (token_count * channel_count);
  for_each_row(sequence_count * block_count, (token_count + 1) * tap_count * op.key_dim,
               [&](size_t task) {
                 const int first = task % block_count * op.key_dim;
                 convolve_channels(ctx, op, task / block_count, first,
                                   std::min(op.key_dim, channel_count - first));
               });
}

void eval(const StateChain& op, const Context& ctx) {
  const size_t head_count = ctx[op.v].shape(-2),
               state_size = ctx[op.v].shape(-1) * ctx[op.k].shape(-1);
  for_each_row(
      ctx[op.state].size() / state_size, ctx[op.v].shape(-3) * state_size,
      [&](size_t task) { run_head_recurrence(ctx, op, task / head_count, task % head_count); });
}

void eval(const Rollback& op, const Context& ctx) {
  const TensorView& out = ctx.outputs[0];
  constexpr size_t kBlockBytes = 64 << 10;
  const TensorView& keep = ctx[op.keep];
  const int64_t token_count = ctx[op.snapshots].shape(keep.ndim());
  const size_t bytes = out.nbytes() / keep.size(),
               block_count = (bytes + kBlockBytes - 1) / kBlockBytes;
  for_each_row(
      keep.size() * block_count, std::min(bytes, kBlockBytes) / sizeof(float), [&](size_t task) {
        const size_t sequence = task / block_count, first = task % block_count * kBlockBytes;
        const int64_t keep_count =
            std::clamp<int64_t>(load_integer(keep, sequence), 0, token_count);
        const char* source =
            keep_count ? ctx[op.snapshots].data + (sequence * token_count + keep_count - 1) * bytes
                       : ctx[op.initial].data + sequence * bytes;
        std::memcpy(out.data + sequence * bytes + first, source + first,
                    std::min(kBlockBytes, bytes - first));
      });
}

}  // namespace moe_core::cpu
