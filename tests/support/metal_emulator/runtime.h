// Runs a compiled kernel with one fiber per GPU thread, and checks its memory accesses and
// barriers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "include/entry.h"

struct Binding {
  char* data;
  size_t bytes;
  bool is_written;
};

struct Kernel {
  KernelEntry entry;
  const char *constants_begin, *constants_end;  // The address range of the kernel's shared library.
};

// With `count_bytes`, each load from the buffer at `watched_buffer` adds to `watched_bytes`.
extern "C" const char* watched_buffer;
extern "C" size_t watched_bytes;

// Runs the grid twice, in opposite orders, from poisoned outputs. Throws if a check fails or the
// two runs differ. With `count_bytes`, returns the number of distinct bytes read from buffers.
size_t run_kernel(const Kernel& kernel, const std::vector<Binding>& bindings,
                  uint32_t threadgroup_count, uint32_t thread_count, bool count_bytes = false);
