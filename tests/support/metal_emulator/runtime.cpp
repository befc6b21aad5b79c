#include "runtime.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

// Saves the callee-saved registers and resumes on another stack. ucontext would add two system
// calls.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
.text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

const char* watched_buffer;
size_t watched_bytes;

namespace {

constexpr uint32_t kSimdWidth = 32, kMaxThreads = 1024, kMaxBuffers = 31;
constexpr size_t kMaxThreadgroupBytes = 32 << 10, kStackBytes = 32 << 10;
constexpr int kPoison = 0xff;  // NaN in every float type.

enum class State { Ready, Reducing, AtBarrier, Finished };

struct Fiber {
  alignas(64) char stack[kStackBytes];
  void* resume;
  ThreadContext context;
  State state;
  int wait_line;  // A line of the shader.
  float* values;
  int count;
  bool is_max;
};

struct DispatchState {
  Kernel kernel;
  std::vector<Binding> bindings;
  std::vector<std::vector<bool>> bytes_read;
  std::map<int, std::vector<char>> threadgroup_memory;
  size_t last_binding = 0;
  std::string fault;
};

std::mutex run_mutex;
Fiber fibers[kMaxThreads];
Fiber* current_fiber;
void* scheduler;
DispatchState run;

void yield_fiber(State state, int line = 0) {
  current_fiber->state = state;
  current_fiber->wait_line = line;
  switch_stack(&current_fiber->resume, scheduler);
}

// An exception cannot cross stacks, so the scheduler throws it.
[[noreturn, gnu::cold]] void fail_dispatch(const char* message, long number = -1) {
  run.fault = message;
  if (number >= 0) run.fault += " " + std::to_string(number);
  yield_fiber(State::Finished);
  __builtin_unreachable();
}

void fiber_main() {
  run.kernel.entry(&current_fiber->context);
  yield_fiber(State::Finished);
}

void start_fiber(Fiber& fiber, const ThreadContext& context) {
  // The frame that `switch_stack` restores: six registers, then the return address, aligned as for
  // a call.
  void** top = reinterpret_cast<void**>(fiber.stack + kStackBytes) - 2;
  *top = reinterpret_cast<void*>(fiber_main);
  fiber.resume = top - 6;
  fiber.context = context;
  fiber.state = State::Ready;
}

// Resumes the fibers and returns true if all wait in `state` at one line. Returns false if none
// does, and throws `divergence_error` if only some do.
bool resume_if_converged(Fiber* first, uint32_t count, State state, const char* divergence_error) {
  Fiber* waiting = std::find_if(first, first + count, [&](auto& f) { return f.state == state; });
  if (waiting == first + count) return false;
  for (Fiber* f = first; f < first + count; ++f) {
    if (f->state != state || f->wait_line != waiting->wait_line)
      throw std::runtime_error(divergence_error);
  }
  std::for_each(first, first + count, [](Fiber& f) { f.state = State::Ready; });
  return true;
}

void reduce_lanes(Fiber* lanes, uint32_t count) {
  for (int i = 0; i < lanes->count; ++i) {
    float result = lanes->values[i];
    for (uint32_t lane = 1; lane < count; ++lane) {
      const float value = lanes[lane].values[i];
      result = lanes->is_max ? std::fmax(result, value) : result + value;
    }
    for (uint32_t lane = 0; lane < count; ++lane) lanes[lane].values[i] = result;
  }
}

// Each simdgroup runs to its next barrier before the next one starts, which exposes a missing
// barrier.
void run_simdgroup(Fiber* lanes, uint32_t count, bool is_reversed) {
  while (true) {
    for (uint32_t i = 0; i < count; ++i) {
      current_fiber = lanes + (is_reversed ? count - 1 - i : i);
      if (current_fiber->state == State::Ready) switch_stack(&scheduler, current_fiber->resume);
      if (!run.fault.empty()) throw std::runtime_error(run.fault);
    }
    if (!resume_if_converged(lanes, count, State::Reducing,
                             "only some lanes reached a simd reduction"))
      return;
    reduce_lanes(lanes, count);
  }
}

void run_grid(uint32_t group_count, uint32_t thread_count, bool is_reversed) {
  const uint32_t simdgroup_count = (thread_count + kSimdWidth - 1) / kSimdWidth;
  for (const Binding& b : run.bindings) {
    if (b.is_written) std::memset(b.data, kPoison, b.bytes);
  }
  for (uint32_t g = 0; g < group_count; ++g) {
    const uint32_t group = is_reversed ? group_count - 1 - g : g;
    for (auto& [_, memory] : run.threadgroup_memory) std::ranges::fill(memory, kPoison);
    for (uint32_t t = 0; t < thread_count; ++t) {
      start_fiber(fibers[t],
                  {group, group_count, group * thread_count + t, group_count * thread_count, t,
                   t % kSimdWidth, t / kSimdWidth, simdgroup_count});
    }
    do {
      for (uint32_t s = 0; s < simdgroup_count; ++s) {
        const uint32_t first = (is_reversed ? simdgroup_count - 1 - s : s) * kSimdWidth;
        run_simdgroup(fibers + first, std::min(kSimdWidth, thread_count - first), is_reversed);
      }
    } while (resume_if_converged(fibers, thread_count, State::AtBarrier,
                                 "only some threads reached a barrier"));
  }
}

bool contains_range(const char* begin, size_t size, const char* address, size_t bytes) {
  return address >= begin && address + bytes <= begin + size;
}

[[gnu::always_inline]] inline bool try_access(size_t index, const char* address, size_t bytes,
                                              bool is_store) {
  const Binding& b = run.bindings[index];
  if (!contains_range(b.data, b.bytes, address, bytes) || (is_store && !b.is_written)) return false;
  if (!is_store && !run.bytes_read.empty()) {
    std::fill_n(run.bytes_read[index].begin() + (address - b.data), bytes, true);
    if (b.data == watched_buffer) watched_bytes += bytes;
  }
  return true;
}

inline void check_access(const char* address, size_t bytes, bool is_store) {
  if (contains_range(current_fiber->stack, sizeof(Fiber), address, bytes)) return;
  if (run.bytes_read.empty() && try_access(run.last_binding, address, bytes, is_store)) return;
  for (size_t i = 0; i < run.bindings.size(); ++i) {
    if (!try_access(i, address, bytes, is_store)) continue;
    run.last_binding = i;
    return;
  }
  for (const auto& [_, memory] : run.threadgroup_memory) {
    if (contains_range(memory.data(), memory.size(), address, bytes)) return;
  }
  if (!is_store && address >= run.kernel.constants_begin && address < run.kernel.constants_end)
    return;
  fail_dispatch(is_store ? "a store is outside the writable buffers" : "a load is out of bounds");
}

std::string copy_outputs() {
  std::string bytes;
  for (const Binding& b : run.bindings) {
    if (b.is_written) bytes.append(b.data, b.bytes);
  }
  return bytes;
}

}  // namespace

size_t run_kernel(const Kernel& kernel, const std::vector<Binding>& bindings,
                  uint32_t threadgroup_count, uint32_t thread_count, bool count_bytes) {
  if (thread_count == 0 || thread_count > kMaxThreads)
    throw std::runtime_error("a threadgroup must have 1 to 1024 threads");
  if (threadgroup_count == 0 || uint64_t{threadgroup_count} * thread_count >> 32)
    throw std::runtime_error("a grid must have 1 to 2^32 - 1 threads");
  if (bindings.empty() || bindings.size() > kMaxBuffers)
    throw std::runtime_error("a kernel must have 1 to 31 buffers");

  const std::lock_guard lock(run_mutex);
  run = {};
  run.kernel = kernel;
  run.bindings = bindings;
  if (count_bytes) {
    for (const Binding& b : bindings) run.bytes_read.emplace_back(b.bytes);
  }
  run_grid(threadgroup_count, thread_count, false);
  const std::string forward_outputs = copy_outputs();
  run_grid(threadgroup_count, thread_count, true);
  if (copy_outputs() != forward_outputs)
    throw std::runtime_error("the result depends on the order of threads");

  size_t total = 0;
  for (const auto& flags : run.bytes_read) total += std::count(flags.begin(), flags.end(), true);
  return total;
}

// The runtime interface of compiled kernels. Clang inserts the calls to the sanitizer hooks.
extern "C" {

void* emulator_buffer(int index) {
  if (index >= std::ssize(run.bindings)) fail_dispatch("nothing is bound at buffer", index);
  return run.bindings[index].data;
}

void* emulator_threadgroup_memory(int variable, unsigned long bytes) {
  const auto [entry, is_new] = run.threadgroup_memory.try_emplace(variable, bytes, kPoison);
  if (is_new) {
    size_t total = 0;
    for (const auto& [_, memory] : run.threadgroup_memory) total += memory.size();
    if (total > kMaxThreadgroupBytes) fail_dispatch("threadgroup memory is over 32 KB:", total);
  }
  return entry->second.data();
}

void emulator_barrier(int line) { yield_fiber(State::AtBarrier, line); }

void emulator_reduce(float* values, int count, bool is_max, int line) {
  current_fiber->values = values;
  current_fiber->count = count;
  current_fiber->is_max = is_max;
  yield_fiber(State::Reducing, line);
}

#define CHECK_ACCESSES_OF(N)                                                       \
  void __sanitizer_cov_load##N(char* address) { check_access(address, N, false); } \
  void __sanitizer_cov_store##N(char* address) { check_access(address, N, true); }
CHECK_ACCESSES_OF(1)
CHECK_ACCESSES_OF(2)
CHECK_ACCESSES_OF(4)
CHECK_ACCESSES_OF(8)
CHECK_ACCESSES_OF(16)

void __ubsan_handle_type_mismatch_minimal() { fail_dispatch("an access is misaligned"); }
void __ubsan_handle_out_of_bounds_minimal() { fail_dispatch("an array index is out of bounds"); }
void __ubsan_handle_shift_out_of_bounds_minimal() { fail_dispatch("a shift is out of range"); }
void __ubsan_handle_add_overflow_minimal() { fail_dispatch("a signed sum overflows"); }
void __ubsan_handle_sub_overflow_minimal() { fail_dispatch("a signed difference overflows"); }
void __ubsan_handle_mul_overflow_minimal() { fail_dispatch("a signed product overflows"); }
void __ubsan_handle_negate_overflow_minimal() { fail_dispatch("a negation overflows"); }
void __ubsan_handle_divrem_overflow_minimal() { fail_dispatch("a division by zero"); }
}
