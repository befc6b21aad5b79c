#include "metal/kernel.h"

namespace mlx_moe::metal {
namespace {

static_assert(kMaxStreams == Enter::kMaxStreams);
static_assert(kMaxStreams * kRowsPerSimdgroup <= kSimdWidth, "hyper_expand needs a lane for each.");

// Binds the buffers of metal/hyper/expansion.metal, with which hyper_expand and hyper_mix begin.
Kernel& bind_expansion(Kernel& kernel, const Expand& op, Outputs out) {
  kernel.bind(op.block, "kBlock").bind(op.add, "kAdd").bind(op.streams, "kStreams");
  return kernel.bind(op.post, "kPost").bind(op.comb, "kComb").bind_output(out, op.new_streams);
}

StreamsShape get_streams_shape(const array& streams) {
  const int stream_count = streams.shape(-2), width = streams.shape(-1);
  return {int64_t(streams.size() / stream_count / width), stream_count, width};
}

// Returns [..., slice_count, mix_size + 1]: each K slice's partial dot products and sum of squares.
array run_mix(const Enter& op, const Context& c, Outputs out) {
  const ExpandParameters p{get_streams_shape(c.in[op.streams]),
                           get_matrix_shape(c.in, *op.projection)};
  const int slice_count = ceil_div(get_input_dim(c.in, *op.projection), kMixSliceSize);
  mx::Shape shape = c.in[op.streams].shape();
  shape[shape.size() - 2] = slice_count;
  shape.back() = p.matrix.row_count + 1;
  array partial_sums = make_scratch(c, shape);
  Expand expand = op.expand.value_or(Expand{});
  expand.streams = op.streams;
  const size_t tile_count = ceil_div(p.matrix.row_count, kRowsPerSimdgroup) + 1;
  Kernel kernel(c, "hyper_mix", shaders::hyper_mix, shaders::hyper_expansion);
  bind_expansion(kernel, expand, out)
      .bind_matrix("Weights", *op.projection)
      .bind_output(partial_sums)
      .dispatch_grid_stride(p, p.streams.token_count * slice_count,
                            std::min<size_t>(tile_count, kMaxSimdgroups));
  return partial_sums;
}

}  // namespace

void encode(const Expand& op, const Context& c, Outputs out) {
  constexpr size_t kSimdgroups = 2;
  const ExpandParameters p{get_streams_shape(c.in[op.streams]),
                           op.projection ? get_matrix_shape(c.in, *op.projection) : MatrixShape{}};
  const size_t tile_count = p.streams.token_count * ceil_div(p.streams.width, 4);
  Kernel kernel(c, "hyper_expand", shaders::hyper_expand, shaders::hyper_expansion);
  bind_expansion(kernel, op, out)
      .set("kHasProjection", op.projection.has_value())
      .bind_matrix("Weights", op.projection.value_or(ProjectionInputs{}))
      .bind_output(out, op.matmul_output)
      .dispatch_grid_stride(
          p, ceil_div(tile_count, op.projection ? kSimdgroups : kSimdgroups * kSimdWidth),
          kSimdgroups);
}

void encode(const Enter& op, const Context& c, Outputs out) {
  const Inputs in = c.in;
  const Enter::Settings& settings = op.settings;
  OptionalArray partial_sums;
  if (op.projection) partial_sums = run_mix(op, c, out);
  const int64_t token_count =
      (op.weights ? in[op.weights] : out[op.pre]).size() / settings.stream_count;
  const int width = op.streams ? in[op.streams].shape(-1) : 0;
  const EnterParameters p{{token_count, settings.stream_count, width},
                          op.get_mix_size(),
                          partial_sums ? partial_sums->shape(-2) : 0,
                          settings.iterations,
                          settings.eps,
                          settings.norm_eps};
  Kernel(c, "hyper_enter", shaders::hyper_enter)
      .set_type("kMix", in.find(op.mix))
      .set("kHasY", bool(op.y))
      .set("kHasComb", bool(op.comb))
      .bind(partial_sums ? partial_sums : in.find(op.mix))
      .bind(op.scale, "kScale")
      .bind(op.base, "kBase")
      .bind(op.expand ? out[op.expand->new_streams] : in.find(op.streams), "kStreams")
      .bind(op.weights, "kWeights")
      .bind(op.norm_weight, "kNormWeight")
      .bind_output(out, op.y)
      .bind_output(out, op.normed)
      .bind_output(out, op.pre)
      .bind_output(out, op.post)
      .bind_output(out, op.comb)
      .dispatch_grid_stride(p, token_count, get_row_simdgroup_count(width));
}

}  // namespace mlx_moe::metal
