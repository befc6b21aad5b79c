// Each operation as a graph of built-in MLX ops, for gradients and for devices without kernels.
// Per-token inputs have exactly one token axis. Outputs may have a wider dtype than the op's.
#pragma once

#include "mlx/stream.h"
#include "operands.h"

namespace mlx_moe {

array build_fallback(const Moe& op, Inputs in, mx::Stream s);
array build_fallback(const DownAccumulate& op, Inputs in, mx::Stream s);
array build_fallback(const Embed& op, Inputs in, mx::Stream s);
array build_fallback(const Linear& op, Inputs in, mx::Stream s);
array build_fallback(const RmsNorm& op, Inputs in, mx::Stream s);
array build_fallback(const MoeBlock& op, Inputs in, mx::Stream s);
array build_fallback(const Combine& op, Inputs in, mx::Stream s);
Arrays build_fallback(const Route& op, Inputs in, mx::Stream s);
Arrays build_fallback(const ConvChain& op, Inputs in, mx::Stream s);
Arrays build_fallback(const StateChain& op, Inputs in, mx::Stream s);
array build_fallback(const Rollback& op, Inputs in, mx::Stream s);
Arrays build_fallback(const Expand& op, Inputs in, mx::Stream s);
Arrays build_fallback(const Enter& op, Inputs in, mx::Stream s);
array build_fallback(const LogSumExp& op, Inputs in, mx::Stream s);
array build_fallback(const Rope& op, Inputs in, mx::Stream s);
array build_fallback(const Attention& op, Inputs in, mx::Stream s);
Arrays build_fallback(const CachedAttention& op, Inputs in, mx::Stream s);
Arrays build_fallback(const AttentionBlock& op, Inputs in, mx::Stream s);

}  // namespace mlx_moe
