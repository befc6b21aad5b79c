#pragma once

#include <algorithm>
#include <cstddef>

namespace moe_core::cpu {

void set_thread_count(int thread_count);
int get_thread_count();

void run_tasks(int count, void (*task)(const void* context, int index), const void* context);

// Calls body(0) to body(count - 1) on the pool and on this thread. The body must not throw.
template <class Body>
void parallel_for(int count, const Body& body) {
  run_tasks(
      count, [](const void* context, int i) { (*static_cast<const Body*>(context))(i); }, &body);
}

// Calls body(row) in parallel, with enough rows per task to amortize scheduling.
template <class Body>
void for_each_row(size_t row_count, size_t floats_per_row, const Body& body) {
  constexpr size_t kTaskFloats = 32 << 10;
  const size_t rows_per_task = kTaskFloats / (floats_per_row + 1) + 1;
  parallel_for((row_count + rows_per_task - 1) / rows_per_task, [&](size_t task) {
    for (size_t row = task * rows_per_task; row < std::min(row_count, (task + 1) * rows_per_task);
         ++row)
      body(row);
  });
}

}  // namespace moe_core::cpu
