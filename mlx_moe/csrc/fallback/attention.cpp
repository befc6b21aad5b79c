// These graphs are also the Metal backend, since mx::fast has tuned kernels there.
#include <limits>

#include "fallback/fallback.h"
#include "fallback/graph_builder.h"
#include "mlx/fast.h"

namespace mlx_moe {
namespace {

struct AttentionBuilder : GraphBuilder {
  // MLX's CPU ops round every intermediate to the dtype of their operands.
  array widen(const array& a) const { return s.device == mx::Device::gpu ? a : to_float32(a); }

  // int32 [B], or a scalar. The limit keeps its sum with a token index from overflowing.
  array get_offsets(const Positions& positions) const {
    constexpr int64_t kLimit = 1 << 30;
    if (!positions.offsets) return array(std::clamp(positions.offset, -kLimit, kLimit), mx::int32);
    array offsets = in[positions.offsets];
    if (offsets.dtype() == mx::uint64) offsets = mx::minimum(offsets, array(kLimit, mx::uint64), s);
    offsets = mx::astype(offsets, mx::int64, s);
    return mx::astype(mx::clip(offsets, array(-kLimit), array(kLimit), s), mx::int32, s);
  }

  array rotate(const array& x, const Positions& positions, const Rotation& rotation) const {
    if (!rotation.frequencies) return x;
    const int size = 2 * in[rotation.frequencies].size();
    const array rotated =
        mx::fast::rope(widen(x), size, rotation.is_interleaved, std::nullopt, 1,
                       get_offsets(positions), mx::reciprocal(in[rotation.frequencies], s), s);
    if (rotation.scale == 1) return rotated;
    const array is_rotated = mx::less(mx::arange(x.shape(-1), s), array(size), s);
    return multiply(rotated, mx::where(is_rotated, array(rotation.scale), array(1.0f), s));
  }

  // Maps [B, L, heads, D] to [B, heads, L, D], normalized and rotated.
  array encode_heads(const CachedAttention& op, array x, Input norm_weight) const {
    if (norm_weight) {
      const array rows = mx::reshape(x, {-1, in[norm_weight].shape(0)}, s);
      x = mx::reshape(mx::fast::rms_norm(widen(rows), in[norm_weight], op.eps, s), x.shape(), s);
    }
    return rotate(mx::swapaxes(x, 1, 2, s), op.positions, op.rotation);
  }

  // Whether the queries at `positions` [..., L, 1] see each of `key_count` keys.
  array make_causal_mask(const array& positions, int key_count, int window) const {
    const array distance = mx::subtract(positions, mx::arange(key_count, s), s);
    return mx::logical_and(mx::greater_equal(distance, array(0), s),
                           mx::less(distance, array(window ? window : key_count), s), s);
  }

  // MLX leaves the result undefined for a query that sees no key.
  array attend(const array& q, const array& k, const array& v, const Softmax& softmax,
               OptionalArray key_mask, bool is_causal) const {
    const int length = q.shape(2), key_count = k.shape(2);
    if (key_count == 0) return mx::zeros({q.shape(0), q.shape(1), length, v.shape(3)}, s);
    const array hidden(-std::numeric_limits<float>::infinity());
    const bool is_additive = key_mask && key_mask->dtype() != mx::bool_;
    if (is_causal && (key_mask || length > key_count)) {
      const array positions = to_column(mx::arange(key_count - length, key_count, s));
      const array is_visible = make_causal_mask(positions, key_count, softmax.window);
      key_mask = !key_mask ? is_visible
                 : is_additive
                     ? mx::where(is_visible, *key_mask, mx::astype(hidden, key_mask->dtype(), s), s)
                     : mx::logical_and(is_visible, *key_mask, s);
      is_causal = false;
    }
    OptionalArray has_key;
    if (key_mask) {
      has_key = mx::any(is_additive ? mx::not_equal(*key_mask, hidden, s) : *key_mask, -1, true, s);
      key_mask = mx::where(*has_key, *key_mask, array(1, key_mask->dtype()), s);
    }
    const mx::Dtype dtype = mx::promote_types(widen(k).dtype(), key_mask.value_or(k).dtype());
    const auto cast = [&](const array& a) { return mx::astype(a, dtype, s); };
    const array out = mx::fast::scaled_dot_product_attention(
        cast(q), cast(k), cast(v), softmax.scale, is_causal && softmax.window ? softmax.window : -1,
        is_causal ? "causal" : "", key_mask,
        softmax.sinks ? OptionalArray(cast(in[softmax.sinks])) : std::nullopt, false, s);
    return has_key ? mask(*has_key, out) : out;
  }

  // Writes `rows` [B, heads, L, D] from `offsets` [B, 1, 1, 1] on, except those outside the cache.
  array write_rows(const array& cache, const array& rows, const array& offsets) const {
    const int length = rows.shape(2);
    const array start = mx::clip(offsets, array(0), array(cache.shape(2) - length), s);
    const array indices = add(start, to_column(mx::arange(length, s)));
    const Routing tokens = validate_ids(mx::subtract(indices, offsets, s), length);
    const array updates = mx::where(tokens.is_valid, mx::take_along_axis(rows, tokens.slots, 2, s),
                                    mx::take_along_axis(cache, indices, 2, s), s);
    return mx::put_along_axis(cache, indices, updates, 2, s);
  }

  // Reads only the used rows of the caches, given an offset at which all the tokens fit.
  Arrays attend_at_offset(const CachedAttention& op, const array& q, Arrays rows) const {
    const int first = op.positions.offset, end = first + q.shape(2);
    for (int i = 0; i < 2; ++i) {
      mx::Shape stop = rows[i].shape();
      stop[2] = end;
      rows[i] = mx::slice_update(in.arrays[i], rows[i], {0, 0, first, 0}, stop, s);
    }
    const array k = slice(rows[0], 2, 0, end), v = slice(rows[1], 2, 0, end);
    return {attend(q, k, v, op.softmax, std::nullopt, true), rows[0], rows[1]};
  }

  Arrays attend_with_mask(const CachedAttention& op, const array& q, const Arrays& rows) const {
    const array offsets = mx::reshape(get_offsets(op.positions), {-1, 1, 1, 1}, s);
    const array positions = add(offsets, to_column(mx::arange(q.shape(2), s)));
    const array keys = write_rows(in.arrays[0], rows[0], offsets),
                values = write_rows(in.arrays[1], rows[1], offsets);
    const int capacity = keys.shape(2);
    // Unused rows may hold NaN, which a zero weight would not hide.
    const array is_used =
        mx::less_equal(to_column(mx::arange(capacity, s)), mx::max(positions, 2, true, s), s);
    const array out = attend(q, mask(is_used, keys), mask(is_used, values), op.softmax,
                             make_causal_mask(positions, capacity, op.softmax.window), false);
    const array overflow(std::numeric_limits<float>::quiet_NaN(), out.dtype());
    return {mx::where(mx::less(positions, array(capacity), s), out, overflow, s), keys, values};
  }
};

}  // namespace

array build_fallback(const RmsNorm& op, Inputs in, mx::Stream s) {
  return mx::fast::rms_norm(AttentionBuilder{{in, s}}.widen(in[op.x]), in.find(op.weight), op.eps,
                            s);
}

array build_fallback(const LogSumExp& op, Inputs in, mx::Stream s) {
  return mx::logsumexp(in[op.x], -1, true, s);
}

array build_fallback(const Rope& op, Inputs in, mx::Stream s) {
  return AttentionBuilder{{in, s}}.rotate(in[op.x], op.positions, op.rotation);
}

array build_fallback(const Attention& op, Inputs in, mx::Stream s) {
  return AttentionBuilder{{in, s}}.attend(in[op.q], in[op.k], in[op.v], op.softmax,
                                          in.find(op.mask), op.is_causal);
}

// The caches are the first two inputs.
Arrays build_fallback(const CachedAttention& op, Inputs in, mx::Stream s) {
  const AttentionBuilder graph{{in, s}};
  if (in[op.q].shape(1) == 0) return {mx::zeros({0}, s), in.arrays[0], in.arrays[1]};
  const array q = graph.encode_heads(op, in[op.q], op.q_norm);
  const Arrays rows{mx::astype(graph.encode_heads(op, in[op.k], op.k_norm), in[op.k].dtype(), s),
                    mx::swapaxes(in[op.v], 1, 2, s)};
  const int64_t offset = op.positions.offset;
  const bool fits =
      !op.positions.offsets && offset >= 0 && offset <= in.arrays[0].shape(2) - q.shape(2);
  Arrays outputs = fits ? graph.attend_at_offset(op, q, rows) : graph.attend_with_mask(op, q, rows);
  outputs[0] = mx::swapaxes(outputs[0], 1, 2, s);
  if (op.gate) {  // The gate of a padding token, whose output is zero, may be NaN.
    const array gate = mx::sigmoid(graph.widen(in[op.gate]), s);
    outputs[0] =
        graph.multiply(outputs[0], graph.mask(mx::not_equal(outputs[0], array(0), s), gate));
  }
  outputs[0] = mx::flatten(outputs[0], 2, 3, s);
  return outputs;
}

Arrays build_fallback(const AttentionBlock& op, Inputs block_inputs, mx::Stream s) {
  Arrays arrays = block_inputs.arrays;
  const Inputs in{arrays};
  const array x = in[op.x];
  const auto add_input = [&](const array& a, mx::Shape shape) {
    arrays.push_back(mx::reshape(mx::astype(a, x.dtype(), s), shape, s));
    return Input{static_cast<int>(arrays.size()) - 1};
  };
  const Input rows = add_input(x, {-1, x.shape(2)});
  const auto project = [&](const ProjectionInputs& projection) {
    const Linear linear{rows, projection, {}, op.norm_weight, op.attention.eps};
    return add_input(build_fallback(linear, in, s),
                     {x.shape(0), x.shape(1), -1, arrays[0].shape(3)});
  };
  CachedAttention attention = op.attention;
  attention.q = project(op.q);
  attention.k = project(op.k);
  attention.v = project(op.v);
  Arrays outputs = build_fallback(attention, in, s);
  const Linear linear{
      add_input(outputs[0], {-1, outputs[0].shape(2)}), op.o, rows, {}, 0, op.scale};
  outputs[0] = mx::reshape(build_fallback(linear, in, s), x.shape(), s);
  return outputs;
}

}  // namespace mlx_moe
