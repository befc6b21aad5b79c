// The dense ops of a decoder layer.
#include "cpu/eval.h"
#include "cpu/token_loops.h"

namespace moe_core::cpu {

void eval(const RmsNorm& op, const Context& ctx) {
  const TensorView& out = ctx.outputs[0];
  normalize_rows(ctx, get_float_pointer(ctx[op.x], 0), out.size() / out.shape(-1),
                 {ctx.find_floats(op.weight), op.eps}, get_output_rows(out, 0));
}

void eval(const Linear& op, const Context& ctx) {
  const TensorView& out = ctx.outputs[0];
  const size_t input_dim = ctx[op.x].shape(-1);
  for_each_dense_chunk(ctx[op.x].size() / input_dim, input_dim, [&](Range tokens) {
    OutputRows rows = get_output_rows(out, tokens.first);
    rows.scale = op.scale;
    rows.residual = ctx.find_floats(op.residual, tokens.first * rows.stride);
    project_rows(ctx, op.projection, get_token_rows(ctx[op.x], tokens), tokens.count, rows,
                 {ctx.find_floats(op.norm_weight), op.eps});
  });
}

}  // namespace moe_core::cpu
