// Builds operations from arguments that moe_core has validated.
#pragma once

#include "backend.h"
#include "mlx/ops.h"
#include "mlx/utils.h"
#include "primitives/primitive.h"

namespace mlx_moe {

// A redundant mx::contiguous is still a graph node, whose overhead is significant for small ops.
inline bool is_known_contiguous(const array& a) {
  if (a.is_tracer()) return false;
  return a.status() == array::unscheduled ? is_kernel_output(a) : a.flags().row_contiguous;
}

// The shape of `a` from `axis` on.
inline mx::Shape get_trailing_shape(const array& a, int axis) {
  return concatenate_shapes({}, a.shape(), axis);
}

// Collects an operation's inputs and outputs. Per-token inputs must be added first.
class CallBuilder {
 public:
  explicit CallBuilder(mx::StreamOrDevice s) : stream_(mx::to_stream(s)) { inputs_.reserve(24); }

  Input add_token_input(const OptionalArray& a) {
    signature_.token_input_count += a.has_value();
    // The CPU adapter copies non-contiguous inputs itself, once their strides are known.
    return signature_.takes_views || get_backend(stream_.device) == Backend::Cpu
               ? append_input(normalize_input(a))
               : add_common_input(a);
  }

  // A per-token input of an op that takes any strides, except on the last axis.
  Input add_view_input(const OptionalArray& a) {
    signature_.takes_views = true;
    return add_token_input(a);
  }

  // Adds a per-token input, and an output that starts as its copy. These inputs must come first,
  // and these outputs last.
  Output add_updated_input(const array& a) {
    add_view_input(a);
    ++signature_.updated_count;
    return add_output(get_trailing_shape(a, 1), a.dtype());
  }

  Input add_common_input(const OptionalArray& input) {
    const OptionalArray a = normalize_input(input);
    return append_input(!a || is_known_contiguous(*a) ? a : mx::contiguous(*a, false, stream_));
  }

  ProjectionInputs add_weights(const Projection& p) {
    return {p.format,
            append_input(p.weight),
            append_input(p.scales),
            append_input(p.biases),
            append_input(p.global_scale),
            append_input(p.bias)};
  }

  ExpertsInputs add_weights(const Experts& e) {
    return {e.gate ? std::optional(add_weights(*e.gate)) : std::nullopt, add_weights(e.up),
            add_weights(e.down), e.activation};
  }

  Output add_output(mx::Shape row_shape, mx::Dtype dtype) {
    signature_.output_row_shapes.push_back(std::move(row_shape));
    signature_.dtypes.push_back(dtype);
    return {static_cast<int>(signature_.dtypes.size()) - 1};
  }

  Inputs get_inputs() const { return {inputs_}; }

  template <class Op>
  Arrays build_outputs(const Op& op, int token_axis_count) {
    signature_.token_axis_count = token_axis_count;
    return mlx_moe::apply_op(op, std::move(signature_), std::move(inputs_), stream_);
  }

  template <class Op>
  array build_output(const Op& op, int token_axis_count, mx::Shape row_shape, mx::Dtype dtype) {
    add_output(std::move(row_shape), dtype);
    return build_outputs(op, token_axis_count)[0];
  }

 private:
  OptionalArray normalize_input(const OptionalArray& a) const {
    if (!a) return a;
    if (a->dtype() == mx::float64) return mx::astype(*a, mx::float32, mx::Device::cpu);
    // Ids usually depend on x through non-differentiable ops.
    const bool is_index = a->is_tracer() && mx::issubdtype(a->dtype(), mx::integer);
    return is_index ? mx::stop_gradient(*a, stream_) : a;
  }

  Input append_input(const OptionalArray& a) {
    if (!a) return {};
    inputs_.push_back(*a);
    return {static_cast<int>(inputs_.size()) - 1};
  }

  mx::Stream stream_;
  std::vector<array> inputs_;
  Signature signature_;
};

}  // namespace mlx_moe
