#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "cpu/huge_pages.h"
#include "mlx/allocator.h"

namespace mlx_moe::cpu_adapter {

inline bool can_map(size_t bytes) {
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return mapping != MAP_FAILED && munmap(mapping, bytes) == 0;
}

// When an allocation fails, MLX's CPU allocator returns null but permanently counts the bytes as
// active, and above its limit every eval synchronizes all streams. So mmap probes large sizes
// first.
inline mlx::core::allocator::Data allocate_or_throw(size_t bytes) {
  constexpr size_t kProbeThreshold = 1 << 30;
  if (bytes < kProbeThreshold || can_map(bytes)) {
    auto data = mlx::core::allocator::malloc(bytes);
    if (data.buffer().ptr() || bytes == 0) return data;
  }
  throw std::invalid_argument("Cannot allocate " + std::to_string(bytes) + " bytes of memory.");
}

inline mlx::core::allocator::Data allocate(size_t bytes) {
  auto data = allocate_or_throw(bytes);
  if (bytes) moe_core::cpu::advise_huge_pages(data.buffer().raw_ptr(), bytes);
  return data;
}

}  // namespace mlx_moe::cpu_adapter
