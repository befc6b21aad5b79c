#pragma once

#include <cmath>

#include "metal/encode.h"
#include "ops/call_builder.h"

namespace mlx_moe {

inline Expand make_expand_op(CallBuilder& call, const array& block, const array& streams,
                             const array& post, const array& comb, const OptionalArray& add) {
  return {.block = call.add_token_input(block),
          .add = call.add_token_input(add),
          .streams = call.add_token_input(streams),
          .post = call.add_token_input(post),
          .comb = call.add_token_input(comb),
          .projection = {},
          .new_streams =
              call.add_output(get_trailing_shape(streams, streams.ndim() - 2), streams.dtype()),
          .matmul_output = {}};
}

// Whether the Metal backend uses MLX's GEMM for this projection, as it does for `linear`.
inline bool uses_mlx_gemm(const array& x, const Projection& projection, mx::StreamOrDevice s) {
  const int width = std::max(x.shape(-1), projection.weight.shape(1));
  return get_backend(mx::to_stream(s).device) == Backend::Metal &&
         metal::select_path(x.size() / x.shape(-1), 1, 1, width) == metal::Path::Sorted;
}

// Returns the new streams and, with a projection, its output.
inline Arrays expand(const array& block, const Projection* projection, const array& streams,
                     const array& post, const array& comb, const OptionalArray& add,
                     mx::StreamOrDevice s) {
  CallBuilder call(s);
  const int token_axis_count = block.ndim() - 1;
  if (projection && uses_mlx_gemm(block, *projection, s)) {
    const Linear op{call.add_token_input(block), call.add_weights(*projection)};
    const array matmul_output =
        call.build_output(op, token_axis_count, {streams.shape(-1)}, mx::float32);
    return {expand(matmul_output, nullptr, streams, post, comb, add, s)[0],
            mx::astype(matmul_output, block.dtype(), s)};
  }
  Expand op = make_expand_op(call, block, streams, post, comb, add);
  if (projection) {
    op.projection = call.add_weights(*projection);
    op.matmul_output = call.add_output({streams.shape(-1)}, block.dtype());
  }
  return call.build_outputs(op, token_axis_count);
}

// Returns the new streams, y, normed y, pre, post and comb; those of disabled stages are absent.
inline std::vector<OptionalArray> enter(const OptionalArray& block, const OptionalArray& post,
                                        const OptionalArray& comb, const OptionalArray& add,
                                        const OptionalArray& streams, const OptionalArray& mix,
                                        const Projection* projection, const OptionalArray& scale,
                                        const OptionalArray& base, const OptionalArray& weights,
                                        const OptionalArray& norm_weight, int iterations, float eps,
                                        float norm_eps, mx::StreamOrDevice s) {
  CallBuilder call(s);
  Enter op{};
  if (block) op.expand = make_expand_op(call, *block, *streams, *post, *comb, add);
  op.streams = block ? op.expand->streams : call.add_token_input(streams);
  op.mix = call.add_token_input(mix);
  op.weights = call.add_token_input(weights);
  op.scale = call.add_common_input(scale);
  op.base = call.add_common_input(base);
  op.norm_weight = call.add_common_input(norm_weight);
  if (projection) op.projection = call.add_weights(*projection);

  // The output head has one scale and n mix values. A full mix has three and (n + 1)^2 - 1.
  const bool is_full_mix = scale && scale->size() == 3;
  const int n = streams       ? streams->shape(-2)
                : is_full_mix ? std::lround(std::sqrt(base->size() + 1)) - 1
                              : base->size();
  op.settings = {n, iterations, eps, norm_eps};
  if (streams && (scale || !norm_weight))
    op.y = call.add_output({streams->shape(-1)}, streams->dtype());
  if (norm_weight) op.normed = call.add_output({streams->shape(-1)}, streams->dtype());
  if (scale) op.pre = call.add_output({n}, mx::float32);
  if (is_full_mix) {
    op.post = call.add_output({n}, mx::float32);
    op.comb = call.add_output({n, n}, mx::float32);
  }
  Arrays outputs = call.build_outputs(op, streams ? streams->ndim() - 2 : mix->ndim() - 1);
  const Outputs out{outputs};
  return {out.find(block ? op.expand->new_streams : Output{}),
          out.find(op.y),
          out.find(op.normed),
          out.find(op.pre),
          out.find(op.post),
          out.find(op.comb)};
}

}  // namespace mlx_moe
