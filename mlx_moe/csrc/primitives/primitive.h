#pragma once

#include <sstream>

#include "backend.h"
#include "cpu_adapter/allocate.h"
#include "cpu_adapter/enqueue.h"
#include "metal/encode.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"
#include "primitives/transforms.h"

namespace mlx_moe {

// On Metal, the other operations run their fallback, which calls MLX's own kernels.
template <class Op>
constexpr bool kHasMetalKernel =
    !(std::is_same_v<Op, Rope> || std::is_same_v<Op, Embed> || std::is_same_v<Op, LogSumExp> ||
      std::is_same_v<Op, AttentionBlock> || std::is_same_v<Op, Attention> ||
      std::is_same_v<Op, CachedAttention>);

// Runs on Metal through `driver`, or on the CPU if that is null.
template <class Op>
Arrays apply_kernels(Transformable<Op> call, Arrays inputs, metal::Driver* driver);

template <class Op>
std::pair<Arrays, Indices> apply_vmap(const Transformable<Op>& call, const Arrays& inputs,
                                      const Indices& axes, metal::Driver* driver) {
  Transformable<Op> batched = call;
  ++batched.signature.token_axis_count;
  const Arrays folded = call.fold_vmap_axis(inputs, axes);
  const auto apply_flat = [&](Inputs flat) { return apply_kernels(call, flat.arrays, driver); };
  return {call.signature.takes_views ? batched.build_in_chunks(folded, apply_flat)
                                     : apply_kernels(batched, folded, driver),
          Indices(call.signature.dtypes.size(), 0)};
}

class KernelPrimitive : public mx::Primitive {
  using Primitive::Primitive;
};

template <class Op>
class FusedPrimitive : public KernelPrimitive {
 public:
  FusedPrimitive(Transformable<Op> call, const Arrays& inputs, metal::Driver* driver)
      : KernelPrimitive(call.s), call_(std::move(call)), driver_(driver) {
    if (std::ranges::none_of(inputs, &array::is_tracer))
      return;  // Without tracers, shapes cannot change.
    for (const array& input : inputs) traced_shapes_.push_back(input.shape());
  }

  const char* name() const override { return Op::kName; }

  // The Metal emulator runs on CPU streams, so the driver, not the device, selects the backend.
  void eval_gpu(const Arrays& inputs, Arrays& outputs) override { eval_cpu(inputs, outputs); }
  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    cpu_adapter::allocate_outputs(inputs, call_.signature, outputs, stream());
    if (std::ranges::all_of(outputs, [](const array& out) { return out.size() == 0; })) return;
    if (!driver_) return cpu_adapter::enqueue(call_.op, inputs, call_.signature, outputs, stream());
    if constexpr (kHasMetalKernel<Op>)
      metal::encode(call_.op, {*driver_, Inputs{inputs}, stream()}, Outputs{outputs});
  }

  Arrays vjp(const Arrays& primals, const Arrays& cotangents, const Indices& argnums,
             const Arrays&) override {
    return call_.vjp(primals, cotangents, argnums);
  }

  Arrays jvp(const Arrays& primals, const Arrays& tangents, const Indices& argnums) override {
    return call_.jvp(primals, tangents, argnums);
  }

  std::pair<Arrays, Indices> vmap(const Arrays& inputs, const Indices& axes) override {
    return apply_vmap(call_, inputs, axes, driver_);
  }

  // A shapeless compile replays the graph without validation. Only the token axes, which validation
  // does not depend on, may differ from the traced shapes.
  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    for (int i = 0; i < std::ssize(traced_shapes_); ++i) {
      mx::Shape expected = traced_shapes_[i];
      if (i < call_.signature.token_input_count) {
        std::copy_n(inputs[0].shape().begin(), call_.signature.token_axis_count, expected.begin());
      }
      if (inputs[i].shape() != expected) {
        std::ostringstream message;
        using mx::operator<<;
        message << "[" << name()
                << "] A function compiled with shapeless=True received an array of shape "
                << inputs[i].shape() << " but expected " << expected << ".";
        throw std::invalid_argument(message.str());
      }
    }
    return call_.signature.get_output_shapes(inputs);
  }

 private:
  Transformable<Op> call_;
  metal::Driver* driver_;
  std::vector<mx::Shape> traced_shapes_;
};

// The sorted path on Metal is a graph of several ops, which transformations must treat as one.
template <class Op>
Arrays apply_sorted_path(const Transformable<Op>& call, const Arrays& inputs,
                         metal::Driver* driver) {
  const auto forward = [=](const Arrays& arrays) {
    return call.build_in_chunks(arrays, [&](Inputs chunk) {
      const mx::Shape shape =
          concatenate_shapes({chunk.arrays[0].shape(0)}, call.signature.output_row_shapes[0]);
      return metal::build_sorted_graph(call.op, *driver, chunk, shape, call.signature.dtypes[0],
                                       call.s);
    });
  };
  // A custom vjp returns a gradient for every input. Unused gradients are never evaluated.
  const auto vjp = [=](const Arrays& primals, const Arrays& cotangents, const Arrays&) {
    Indices float_indices;
    Arrays gradients;
    for (int i = 0; i < std::ssize(primals); ++i) {
      if (mx::issubdtype(primals[i].dtype(), mx::floating)) float_indices.push_back(i);
      gradients.push_back(mx::zeros_like(primals[i], call.s));
    }
    const Arrays float_gradients = call.vjp(primals, cotangents, float_indices);
    for (size_t i = 0; i < float_indices.size(); ++i)
      gradients[float_indices[i]] = float_gradients[i];
    return gradients;
  };
  const auto jvp = [=](const Arrays& primals, const Arrays& tangents, const Indices& argnums) {
    return call.jvp(primals, tangents, argnums);
  };
  const auto vmap = [=](const Arrays& arrays, const Indices& axes) {
    return apply_vmap(call, arrays, axes, driver);
  };
  return mx::custom_function(forward, vjp, jvp, vmap)(inputs);
}

template <class Op>
Arrays apply_kernels(Transformable<Op> call, Arrays inputs, metal::Driver* driver) {
  const Signature& signature = call.signature;
  if constexpr (requires { metal::should_sort(call.op, Inputs{inputs}); }) {
    if (driver && metal::should_sort(call.op, Inputs{inputs}))
      return apply_sorted_path(call, inputs, driver);
  }
  if (signature.dtypes.size() == 1) {  // Avoids the vector copies of make_arrays.
    mx::Shape shape =
        concatenate_shapes(signature.get_token_shape(inputs), signature.output_row_shapes[0]);
    const mx::Dtype dtype = signature.dtypes[0];
    auto primitive = std::make_shared<FusedPrimitive<Op>>(std::move(call), inputs, driver);
    return {array(std::move(shape), dtype, std::move(primitive), std::move(inputs))};
  }
  return array::make_arrays(signature.get_output_shapes(inputs), signature.dtypes,
                            std::make_shared<FusedPrimitive<Op>>(call, inputs, driver), inputs);
}

// Returns the outputs of `op`: from a kernel if the device has one, otherwise from the fallback.
template <class Op>
Arrays apply_op(const Op& op, Signature signature, Arrays inputs, mx::Stream stream) {
  Transformable<Op> call{op, std::move(signature), stream};
  const Backend backend = get_backend(stream.device);
  if (!has_kernels(backend) || (backend == Backend::Metal && !kHasMetalKernel<Op>))
    return call.build_fallback_graph(inputs);
  // MLX's cost per graph input is significant in a CPU decode step. Evaluated weights need no
  // scheduling, unless a transformation has to see them.
  const auto first_common = inputs.begin() + call.signature.token_input_count;
  const auto is_constant = [](const array& a) { return !a.has_primitive() && a.is_available(); };
  if (backend == Backend::Cpu && std::ranges::none_of(inputs, &array::is_tracer) &&
      std::all_of(first_common, inputs.end(), is_constant)) {
    call.signature.constants = std::make_shared<const Arrays>(std::move_iterator(first_common),
                                                              std::move_iterator(inputs.end()));
    inputs.erase(first_common, inputs.end());
  }
  return apply_kernels(std::move(call), std::move(inputs),
                       backend == Backend::Metal ? get_metal_driver() : nullptr);
}

// Whether one of this extension's kernels computes `a`, which is then row-contiguous.
inline bool is_kernel_output(const array& a) {
  return a.has_primitive() && dynamic_cast<const KernelPrimitive*>(&a.primitive());
}

}  // namespace mlx_moe
