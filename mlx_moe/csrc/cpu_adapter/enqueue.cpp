#include "cpu_adapter/enqueue.h"

#include <algorithm>
#include <cstring>
#include <sstream>

#include "cpu/thread_pool.h"
#include "cpu_adapter/allocate.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/utils.h"

namespace mlx_moe::cpu_adapter {
namespace {

template <int Bytes>
void gather_elements(const char* source, ptrdiff_t stride, int count, char* destination) {
  for (ptrdiff_t i = 0; i < count; ++i)
    std::memcpy(destination + i * Bytes, source + i * stride * Bytes, Bytes);
}

void copy_to_contiguous(const array& view, array& out) {
  const int width = view.ndim() ? view.shape(-1) : 1;
  const ptrdiff_t stride = view.ndim() ? view.strides(-1) : 1, bytes = view.itemsize();
  const auto copy_row = bytes == 1   ? gather_elements<1>
                        : bytes == 2 ? gather_elements<2>
                        : bytes == 4 ? gather_elements<4>
                                     : gather_elements<8>;
  cpu::for_each_row(view.size() / width, width, [&](size_t row) {
    const char* source = view.data<char>();
    ptrdiff_t remaining_index = row;
    for (int axis = static_cast<int>(view.ndim()) - 2; axis >= 0;
         remaining_index /= view.shape(axis--)) {
      source += remaining_index % view.shape(axis) * view.strides(axis) * bytes;
    }
    char* destination = out.data<char>() + row * width * bytes;
    if (stride != 1) return copy_row(source, stride, width, destination);
    std::memcpy(destination, source, width * bytes);
  });
}

// Allocates `contiguous`, and enqueues a copy of `view` into it.
void enqueue_copy(const array& view, array& contiguous, mx::Stream stream) {
  contiguous.set_data(allocate(contiguous.nbytes()));
  if (view.size() == 0) return;
  mx::cpu::get_command_encoder(stream).dispatch(
      [source = array::unsafe_weak_copy(view),
       destination = array::unsafe_weak_copy(contiguous)]() mutable {
        copy_to_contiguous(source, destination);
      });
}

// An array that is part of a graph must be destroyed on the graph's thread, so tasks hold copies. A
// weak copy lets MLX donate the buffer, which matters only for large arrays.
Arrays detach_arrays(const Arrays& arrays, bool is_weak) {
  Arrays copies;
  copies.reserve(arrays.size());
  for (const array& a : arrays) {
    if (!a.has_primitive()) {
      copies.push_back(a);
    } else if (is_weak) {
      copies.push_back(array::unsafe_weak_copy(a));
    } else {
      copies.emplace_back(a.shape(), a.dtype(), nullptr, Arrays{}).copy_shared_buffer(a);
    }
  }
  return copies;
}

// In a model of a few layers, the previous step's pending task may be the only other reference.
// Waiting could deadlock if the stream depends on GPU work that MLX has not yet committed.
bool wait_until_donatable(const array& a, mx::Stream stream) {
  if (!a.is_donatable() && !mx::is_available(mx::Device::gpu)) mx::synchronize(stream);
  return a.is_donatable();
}

ScalarType get_scalar_type(mx::Dtype dtype) {
  using enum ScalarType;
  static constexpr std::pair<mx::Dtype, ScalarType> kTypes[] = {
      {mx::bfloat16, BFloat16}, {mx::float32, Float32}, {mx::uint32, Uint32},
      {mx::float16, Float16},   {mx::int32, Int32},     {mx::uint8, Uint8},
      {mx::int8, Int8},         {mx::int16, Int16},     {mx::int64, Int64},
      {mx::uint16, Uint16},     {mx::uint64, Uint64},   {mx::bool_, Uint8}};
  for (const auto& [candidate, type] : kTypes) {
    if (candidate == dtype) return type;
  }
  std::ostringstream message;
  message << "[mlx_moe] The CPU kernels do not support dtype " << dtype << ".";
  throw std::invalid_argument(message.str());
}

}  // namespace

void allocate_outputs(const Arrays& inputs, const Signature& signature, Arrays& outputs,
                      mx::Stream stream) {
  // Each output has its own references to the inputs, which would prevent donation. MLX drops them
  // right after this evaluation, unless it retains the graph.
  for (array& out : outputs) {
    if (signature.updated_count > 0 && !out.is_tracer() && &out.inputs() != &inputs)
      out.inputs().clear();
  }
  const size_t first_updated = outputs.size() - signature.updated_count;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (i < first_updated) {
      outputs[i].set_data(allocate(outputs[i].nbytes()));
    } else if (const array& input = inputs[i - first_updated];
               input.flags().row_contiguous && wait_until_donatable(input, stream)) {
      outputs[i].copy_shared_buffer(input);
    } else {
      enqueue_copy(input, outputs[i], stream);
    }
  }
}

// A pending task refers to its buffers, which prevents donation. An op that updates an input
// therefore counts as large, which limits how far MLX runs ahead of it: see submit_task.
TaskOperands::TaskOperands(const Arrays& inputs, const Signature& signature, const Arrays& outputs,
                           mx::Stream stream)
    : is_large(signature.updated_count > 0 ||
               std::ranges::any_of(outputs, [](const array& a) { return a.nbytes() >= 1 << 20; })),
      in(detach_arrays(inputs, is_large)),
      out(detach_arrays(outputs, is_large)),
      constants(signature.constants) {
  for (int i = signature.updated_count; i < signature.token_input_count; ++i) {
    const array& a = inputs[i];
    if (a.flags().row_contiguous ||
        (signature.takes_views && (a.shape(-1) == 1 || a.strides(-1) == 1)))
      continue;
    array contiguous(a.shape(), a.dtype(), nullptr, {});
    enqueue_copy(a, contiguous, stream);
    in[i] = array::unsafe_weak_copy(contiguous);
    mx::cpu::get_command_encoder(stream).add_temporary(std::move(contiguous));
  }
}

std::vector<cpu::TensorView> TaskOperands::make_views() {
  std::vector<cpu::TensorView> tensors;
  tensors.reserve(in.size() + out.size() + (constants ? constants->size() : 0));
  for (const Arrays* arrays : std::initializer_list<const Arrays*>{&in, constants.get(), &out}) {
    if (!arrays) continue;
    for (const array& a : *arrays) {
      tensors.push_back({a.size() ? const_cast<char*>(a.data<char>()) : nullptr,
                         get_scalar_type(a.dtype()),
                         {a.shape().data(), a.ndim()},
                         {a.strides().data(), a.ndim()}});
    }
  }
  return tensors;
}

std::shared_ptr<void> MlxAllocator::allocate(size_t byte_count) {
  const auto data = std::make_shared<mx::allocator::Data>(cpu_adapter::allocate(byte_count));
  return {data, data->buffer().raw_ptr()};
}

void submit_task(std::function<void()> task, bool is_large, mx::Stream stream) {
  // A small task owns its buffers, so it bypasses MLX's encoder, whose lookup takes two system
  // calls.
  if (!is_large) return mx::scheduler::enqueue(stream, std::move(task));
  mx::cpu::get_command_encoder(stream).dispatch(std::move(task));
  // MLX allocates outputs when it enqueues their ops, up to ten tasks of ten ops ahead. Counting
  // this op as a whole task lets a sequence of them reuse a few buffers.
  mx::scheduler::notify_new_task(stream);
  mx::scheduler::enqueue(stream, [stream] { mx::scheduler::notify_task_completion(stream); });
}

}  // namespace mlx_moe::cpu_adapter
