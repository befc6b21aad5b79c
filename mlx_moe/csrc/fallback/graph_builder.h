// Building blocks of the fallback graphs.
#pragma once

#include <cmath>
#include <numbers>

#include "fallback/gguf.h"
#include "mlx/ops.h"
#include "operands.h"

namespace mlx_moe {

struct Routing {
  array is_valid;  // Whether each pair has an expert.
  array slots;     // In range for every pair, as MLX's gather requires.
};

struct GraphBuilder {
  Inputs in;
  mx::Stream s;

  array to_float32(const array& a) const { return mx::astype(a, mx::float32, s); }
  array to_column(const array& a) const { return mx::expand_dims(a, -1, s); }
  array multiply(const array& a, const array& b) const { return mx::multiply(a, b, s); }
  array multiply(const array& a, float b) const { return multiply(a, array(b)); }
  array add(const array& a, const array& b) const { return mx::add(a, b, s); }
  array add(const array& a, float b) const { return add(a, array(b)); }
  array sum(const array& a, int axis) const { return mx::sum(a, axis, false, s); }

  // Elements [first, end) along one axis.
  array slice(const array& a, int axis, int first, int end) const {
    mx::Shape start(a.ndim(), 0), stop = a.shape();
    start[axis] = first;
    stop[axis] = end;
    return mx::slice(a, start, stop, s);
  }

  // a / (sum(a, axis) + epsilon)
  array normalize(const array& a, int axis, float epsilon) const {
    return mx::divide(a, add(mx::sum(a, axis, true, s), epsilon), s);
  }

  // 1 / sqrt(factor * sum(a^2) + eps), along the last axis.
  array compute_inverse_norm(const array& a, float factor, float eps) const {
    const array sum_squares = mx::sum(mx::square(a, s), -1, true, s);
    return mx::divide(array(1.0f), mx::sqrt(add(multiply(sum_squares, factor), eps), s), s);
  }

  array rms_norm(const array& a, Input norm_weight, float eps) const {
    return multiply(multiply(a, compute_inverse_norm(a, 1.0f / a.shape(-1), eps)),
                    to_float32(in[norm_weight]));
  }

  array silu(const array& a) const { return multiply(a, mx::sigmoid(a, s)); }

  // Uses where(): multiplying by zero would propagate a NaN.
  array mask(const array& is_valid, const array& a) const {
    return mx::where(is_valid, a, array(0, a.dtype()), s);
  }

  // fp16 intermediates overflow, and MLX's CPU matmul accumulates in the dtype of its operands.
  mx::Dtype get_matmul_dtype(const array& x) const {
    return x.dtype() == mx::bfloat16 && s.device == mx::Device::gpu ? mx::bfloat16 : mx::float32;
  }

  Routing validate_ids(const array& ids, int count) const {
    const array index = mx::astype(ids, mx::int64, s);
    const array is_valid =
        mx::logical_and(mx::greater_equal(index, array(0), s), mx::less(index, array(count), s), s);
    return {is_valid, mx::astype(mask(is_valid, index), mx::uint32, s)};
  }

  Routing resolve_slots(Input ids, Input slot_map, const ProjectionInputs& weights) const {
    const int slot_count = get_expert_count(in, weights);
    if (!slot_map) return validate_ids(in[ids], slot_count);
    const Routing experts = validate_ids(in[ids], in[slot_map].shape(0));
    const Routing cached = validate_ids(mx::take(in[slot_map], experts.slots, s), slot_count);
    return {mx::logical_and(experts.is_valid, cached.is_valid, s), cached.slots};
  }

  // Multiplies rows [P, K] by the matrices at slots [P], or by the only matrix. The result is
  // float32 if there is a global scale or a bias.
  array project(const array& rows, const ProjectionInputs& p, const OptionalArray& slots,
                bool sorted = false) const {
    const auto gather_per_row = [&](Input per_expert) {
      return to_float32(slots ? mx::take(in[per_expert], *slots, 0, s) : in[per_expert]);
    };
    const array x = mx::expand_dims(rows, slots ? 1 : 0, s);
    const array index = slots.value_or(array({0u}));
    sorted = sorted && slots;
    // Without slots this is quantized_matmul, which shares weights among even a few rows.
    const auto multiply_quantized = [&](const char* mode) {
      return mx::flatten(
          mx::gather_qmm(x, in[p.weight], in[p.scales], in.find(p.biases), std::nullopt, slots,
                         true, p.format.group_size, p.format.bits, mode, std::nullopt, sorted, s),
          0, 1, s);
    };
    const array y = [&] {
      switch (p.format.mode) {
        case FormatMode::Dense: {
          const array weight = mx::swapaxes(in[p.weight], 1, 2, s);
          return mx::flatten(mx::gather_mm(x, weight, std::nullopt, index, sorted, s), 0, 1, s);
        }
        case FormatMode::Affine:
          return multiply_quantized("affine");
        case FormatMode::Fp8: {
          // MLX has no such matmul. Decode each row's matrix, or else each expert's if that is
          // less.
          const bool decodes_per_row = slots && int(slots->size()) < in[p.weight].shape(0);
          const auto select = [&](Input a) {
            return decodes_per_row ? mx::take(in[a], *slots, 0, s) : in[a];
          };
          const array codes = mx::from_fp8(mx::view(select(p.weight), mx::uint8, s), x.dtype(), s);
          const array groups = multiply(mx::unflatten(codes, -1, {-1, p.format.group_size}, s),
                                        to_column(select(p.scales)));
          const array weight =
              mx::swapaxes(mx::astype(mx::flatten(groups, 2, 3, s), x.dtype(), s), 1, 2, s);
          return mx::flatten(decodes_per_row
                                 ? mx::matmul(x, weight, s)
                                 : mx::gather_mm(x, weight, std::nullopt, index, sorted, s),
                             0, 1, s);
        }
        case FormatMode::Mxfp4:
          return multiply_quantized("mxfp4");
        case FormatMode::Mxfp8:
          return multiply_quantized("mxfp8");
        case FormatMode::Nvfp4: {
          const array unscaled = multiply_quantized("nvfp4");
          if (!p.global_scale) return unscaled;
          const array scale =
              multiply(gather_per_row(p.global_scale), 1 / kNvfp4GlobalScaleDivisor);
          return multiply(unscaled, to_column(scale));
        }
        case FormatMode::KQuant:
        case FormatMode::Iq4Xs:
        case FormatMode::Iq4Nl:
        case FormatMode::Q4_0: {
          const ExpandedWeights weights(p.format, in[p.weight], in[p.scales], in.find(p.biases), s);
          return mx::flatten(weights.multiply(x, index, sorted), 0, 1, s);
        }
      }
      __builtin_unreachable();
    }();
    return p.bias ? mx::add(y, gather_per_row(p.bias), s) : y;
  }

  array apply_nonlinearity(const array& g, const Activation& activation) const {
    using enum Activation::Kind;
    switch (activation.kind) {
      case Silu:
        return multiply(g, mx::sigmoid(multiply(g, activation.alpha), s));
      case Gelu: {
        const array erf = mx::erf(multiply(g, 1 / std::numbers::sqrt2_v<float>), s);
        return multiply(multiply(g, 0.5f), mx::add(erf, array(1.0f), s));
      }
      case GeluTanh: {
        const array cubic = mx::add(g, multiply(multiply(mx::square(g, s), g), 0.044715f), s);
        return multiply(g,
                        mx::sigmoid(multiply(cubic, std::sqrt(8 / std::numbers::pi_v<float>)), s));
      }
      case Relu:
        return mx::maximum(g, array(0.0f), s);
      case Relu2:
        break;
    }
    return mx::square(mx::maximum(g, array(0.0f), s), s);
  }

  array activate(const OptionalArray& gate, const array& up, const Activation& activation) const {
    array g = to_float32(gate.value_or(up)), u = to_float32(up);
    if (std::isfinite(activation.limit)) {
      g = mx::minimum(g, array(activation.limit), s);
      u = mx::clip(u, array(-activation.limit), array(activation.limit), s);
    }
    const array a = apply_nonlinearity(g, activation);
    return gate ? multiply(a, mx::add(u, array(activation.up_offset), s)) : a;
  }

  array apply_mlp(const array& rows, const ExpertsInputs& experts, const OptionalArray& slots,
                  bool sorted = false) const {
    OptionalArray gate;
    if (experts.gate) gate = project(rows, *experts.gate, slots, sorted);
    const array h = activate(gate, project(rows, experts.up, slots, sorted), experts.activation);
    return project(mx::astype(h, rows.dtype(), s), experts.down, slots, sorted);
  }

  // Maps x [T, H] to [T, k, H]. With many pairs, gather_qmm is faster if they are sorted by expert.
  array compute_pair_outputs(const array& x, const Routing& routing,
                             const ExpertsInputs& experts) const {
    constexpr size_t kMinSortedPairs = 64;
    const array rows = mask(to_column(routing.is_valid), mx::expand_dims(x, 1, s));
    const array flat = mx::flatten(rows, 0, 1, s), slots = mx::flatten(routing.slots, s);
    if (slots.size() < kMinSortedPairs) {
      return mx::reshape(apply_mlp(flat, experts, slots), rows.shape(), s);
    }
    const array order = mx::argsort(slots, s);
    const array y =
        apply_mlp(mx::take(flat, order, 0, s), experts, mx::take(slots, order, s), true);
    return mx::reshape(mx::take(y, mx::argsort(order, s), 0, s), rows.shape(), s);
  }

  array sum_pairs(const array& pairs, Input scores, const array& is_valid) const {
    const array weights = to_column(mask(is_valid, to_float32(in[scores])));
    return mx::sum(multiply(mask(to_column(is_valid), pairs), weights), 1, false, s);
  }

  array add_shared_output(const array& routed, array shared, Input x, Input gate) const {
    if (gate) {
      const array logit = mx::sum(multiply(to_float32(in[x]), to_float32(in[gate])), -1, true, s);
      shared = multiply(shared, mx::sigmoid(logit, s));
    }
    return mx::add(routed, shared, s);
  }
};

}  // namespace mlx_moe
