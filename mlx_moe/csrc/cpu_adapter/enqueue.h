// Runs moe_core's CPU kernels on MLX arrays, on the thread of an MLX stream.
#pragma once

#include <functional>

#include "cpu/eval.h"
#include "mlx/stream.h"
#include "primitives/transforms.h"

namespace mlx_moe::cpu_adapter {

// An operation's arrays, in a form that the stream's thread may hold and destroy.
struct TaskOperands {
  // Enqueues contiguous copies of the per-token inputs whose strides the kernel does not support.
  TaskOperands(const Arrays& inputs, const Signature&, const Arrays& outputs, mx::Stream stream);

  // Returns views of the inputs, followed by views of the outputs.
  std::vector<cpu::TensorView> make_views();

  bool is_large;
  Arrays in, out;
  std::shared_ptr<const Arrays> constants;
};

struct MlxAllocator : cpu::Allocator {
  std::shared_ptr<void> allocate(size_t byte_count) override;
};

// An updated input gives its buffer to its output if nothing else refers to it, or else is copied.
void allocate_outputs(const Arrays& inputs, const Signature&, Arrays& outputs, mx::Stream stream);

void submit_task(std::function<void()> task, bool is_large, mx::Stream stream);

template <class Op>
void enqueue(const Op& op, const Arrays& inputs, const Signature& signature, const Arrays& outputs,
             mx::Stream stream) {
  TaskOperands operands(inputs, signature, outputs, stream);
  const bool is_large = operands.is_large;
  auto task = [op, operands = std::move(operands)]() mutable {
    const std::vector<cpu::TensorView> views = operands.make_views();
    const std::span tensors(views);
    MlxAllocator allocator;
    const size_t input_count = tensors.size() - operands.out.size();
    cpu::eval(op, {tensors.first(input_count), tensors.subspan(input_count), allocator});
  };
  submit_task(std::move(task), is_large, stream);
}

}  // namespace mlx_moe::cpu_adapter
