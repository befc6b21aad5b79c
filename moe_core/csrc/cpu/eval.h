// The entry points of the CPU backend. A framework supplies tensor views and an allocator.
#pragma once

#include <memory>
#include <span>

#include "attention_operations.h"
#include "cpu/tensor_view.h"

namespace moe_core::cpu {

// Provides scratch memory. It is called only on the thread that calls `eval`.
class Allocator {
 public:
  virtual ~Allocator() = default;

  // Returns uninitialized memory with any alignment, or throws.
  virtual std::shared_ptr<void> allocate(size_t byte_count) = 0;
};

// The tensors of one call. The caller has validated them, and has allocated the outputs, of which
// at least one is not empty.
struct Context {
  std::span<const TensorView> inputs, outputs;
  Allocator& allocator;
  const KernelTable& kernels = get_kernels();

  const TensorView& operator[](Input input) const { return inputs[input.index]; }
  const TensorView& operator[](Output output) const { return outputs[output.index]; }

  // Null if the input is absent.
  FloatPointer find_floats(Input input, size_t offset = 0) const {
    return input ? get_float_pointer((*this)[input], offset) : FloatPointer{};
  }
};

// Each runs on the thread pool and returns when the outputs are written.
void eval(const Moe& op, const Context& ctx);
void eval(const DownAccumulate& op, const Context& ctx);
void eval(const MoeBlock& op, const Context& ctx);
void eval(const RmsNorm& op, const Context& ctx);
void eval(const Dequantize& op, const Context& ctx);
void eval(const Embed& op, const Context& ctx);
void eval(const Linear& op, const Context& ctx);
void eval(const Combine& op, const Context& ctx);
void eval(const Route& op, const Context& ctx);
void eval(const ConvChain& op, const Context& ctx);
void eval(const StateChain& op, const Context& ctx);
void eval(const Rollback& op, const Context& ctx);
void eval(const Expand& op, const Context& ctx);
void eval(const Enter& op, const Context& ctx);
void eval(const LogSumExp& op, const Context& ctx);
void eval(const Rope& op, const Context& ctx);
void eval(const Attention& op, const Context& ctx);
void eval(const CachedAttention& op, const Context& ctx);
void eval(const AttentionBlock& op, const Context& ctx);

}  // namespace moe_core::cpu
