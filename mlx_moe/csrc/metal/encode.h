// The Metal backend. Kernels compile when they are first encoded.
#pragma once

#include "metal/driver.h"
#include "operands.h"

namespace mlx_moe::metal {

struct Context {
  Driver& driver;
  Inputs in;
  mx::Stream stream;
  bool is_lazy = false;  // Whether dispatches become graph nodes instead of being encoded.
};

// Dispatches the kernels of an operation. `out` is allocated and not empty.
void encode(const Moe& op, const Context& c, array& out);
void encode(const MoeBlock& op, const Context& c, array& out);
void encode(const DownAccumulate& op, const Context& c, array& out);
void encode(const Linear& op, const Context& c, array& out);
void encode(const RmsNorm& op, const Context& c, array& out);
void encode(const Combine& op, const Context& c, array& out);
void encode(const Route& op, const Context& c, Outputs out);
void encode(const ConvChain& op, const Context& c, Outputs out);
void encode(const StateChain& op, const Context& c, Outputs out);
void encode(const Rollback& op, const Context& c, array& out);
void encode(const Expand& op, const Context& c, Outputs out);
void encode(const Enter& op, const Context& c, Outputs out);

// Gemv is for one token. Grouped decodes an expert's weights once per M tile of its tokens. Sorted
// uses MLX's GEMMs, which are tuned for each Apple GPU, so it needs a lazy Context.
enum class Path { Gemv, Grouped, Sorted };

// `width` is the largest dimension of the weights. A linear layer has one expert. `routes` is set
// for a MoeBlock.
Path select_path(size_t token_count, size_t top_k, size_t expert_count, size_t width,
                 bool routes = false);

// The row strides of the weight, scales and offsets, in elements. Kernels are compiled for them.
inline std::vector<int64_t> get_row_strides(const Projection& p) {
  return {p.weight.strides(1), p.scales ? p.scales->strides(1) : 0,
          p.biases ? p.biases->strides(1) : 0};
}

// Whether any matmul of the operation takes the sorted path.
bool should_sort(const Moe& op, Inputs in);
bool should_sort(const MoeBlock& op, Inputs in);
bool should_sort(const DownAccumulate& op, Inputs in);
bool should_sort(const Linear& op, Inputs in);

// Returns `op` as a graph of kernels and MLX ops.
template <class Op>
array build_sorted_graph(const Op& op, Driver& driver, Inputs in, mx::Shape shape, mx::Dtype dtype,
                         mx::Stream s) {
  array out(std::move(shape), dtype, nullptr, {});
  encode(op, {driver, in, s, true}, out);
  return out;
}

}  // namespace mlx_moe::metal
