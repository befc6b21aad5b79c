#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace moe_core::cpu {

// Large allocations are newly mapped, and one page fault per 4 KB costs more than the kernel that
// writes them. Many Linux systems enable transparent huge pages only through madvise.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t byte_count) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePageBytes = 2 << 20;
  if (byte_count < 2 * kHugePageBytes) return;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (address + kHugePageBytes - 1) & -kHugePageBytes;
  madvise(reinterpret_cast<void*>(first), ((address + byte_count) & -kHugePageBytes) - first,
          MADV_HUGEPAGE);
#endif
}

}  // namespace moe_core::cpu
