// How the runtime calls a compiled kernel.
#pragma once

struct ThreadContext {
  unsigned threadgroup_position_in_grid, threadgroups_per_grid;
  unsigned thread_position_in_grid, threads_per_grid;
  unsigned thread_position_in_threadgroup, thread_index_in_simdgroup;
  unsigned simdgroup_index_in_threadgroup, simdgroups_per_threadgroup;
};

using KernelEntry = void (*)(const ThreadContext*);

// These fail the dispatch if nothing is bound at `index`, or if the memory passes Metal's limit.
extern "C" void* emulator_buffer(int index);
extern "C" void* emulator_threadgroup_memory(int variable, unsigned long bytes);

struct BufferArgument {
  int index;

  template <class T>
  operator T*() const {
    return static_cast<T*>(emulator_buffer(index));
  }
};

struct ReferenceArgument {
  int index;

  template <class T>
  operator T&() const {
    return *static_cast<T*>(emulator_buffer(index));
  }
};
