// Aligned memory and strided views for an ExpertStore, which MLX's ops cannot create.
#pragma once

#include "cpu_adapter/allocate.h"
#include "weights.h"

namespace mlx_moe {

inline array allocate_slots(int slot_count, int slot_bytes, size_t alignment) {
  const size_t size = size_t{1} * slot_count * slot_bytes;
  array memory(cpu_adapter::allocate(size + alignment - 1), {slot_count, slot_bytes}, mx::uint8);
  array aligned(memory.shape(), mx::uint8, nullptr, {});
  const auto padding = -reinterpret_cast<uintptr_t>(memory.data<char>()) % alignment;
  aligned.copy_shared_buffer(memory, memory.strides(), memory.flags(), size, padding);
  aligned.set_status(array::available);
  return aligned;
}

// A view of `slots` whose entry i on the first axis starts `byte_offset` bytes into slot i.
inline array make_slot_view(const array& slots, int byte_offset, const std::vector<int>& shape,
                            mx::Dtype dtype) {
  array bytes(slots.shape(), mx::uint8, nullptr, {});
  bytes.copy_shared_buffer(slots, slots.strides(), {}, slots.size() - byte_offset, byte_offset);
  array view(mx::Shape(shape.begin(), shape.end()), dtype, nullptr, {});
  mx::Strides strides = view.strides();
  strides[0] = slots.shape(1) / dtype.size();
  view.copy_shared_buffer(bytes, strides, {}, bytes.data_size() / dtype.size());
  view.set_status(array::available);
  return view;
}

}  // namespace mlx_moe
