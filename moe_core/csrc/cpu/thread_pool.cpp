#include "cpu/thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace moe_core::cpu {
namespace {

using namespace std::chrono_literals;

std::atomic<int> pool_size{1};

// Tells the core that this is a spin loop, without giving up the time slice.
void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Returns whether `is_done` became true within `timeout`.
bool spin_until(const auto& is_done, std::chrono::microseconds timeout, void (*relax)()) {
  if (is_done()) return true;
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!is_done()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    relax();
  }
  return true;
}

// A condition variable whose notification costs one load while no thread sleeps.
class Event {
 public:
  void sleep_until(const auto& is_done) {
    std::unique_lock lock(mutex_);
    ++sleeper_count_;
    condition_.wait(lock, is_done);
    --sleeper_count_;
  }

  void notify_all() {
    if (sleeper_count_ == 0) return;
    // Orders this after a sleeper's check of its condition. A notification under the lock would
    // wake threads only to block them.
    std::unique_lock{mutex_}.unlock();
    condition_.notify_all();
  }

 private:
  std::atomic<int> sleeper_count_{0};
  std::mutex mutex_;
  std::condition_variable condition_;
};

// A job completes when its tasks do. There is no barrier across workers, so one that is asleep or
// descheduled without a task does not delay it.
class ThreadPool {
 public:
  void run_job(int count, void (*task)(const void*, int), const void* context) {
    const std::lock_guard job_lock(job_mutex_);
    if (const int size = pool_size; thread_count_.exchange(size) < size) resized_.notify_all();
    for (; started_count_ < thread_count_; ++started_count_)
      std::thread([this, index = started_count_] { run_worker(index); }).detach();
    task_ = task;
    context_ = context;
    task_count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    has_tasks_.notify_all();
    run_unclaimed_tasks();
    // This thread never yields: on a busy machine, that would cost a time slice per job. A longer
    // wait means that a worker was descheduled, and sleeping frees this core for it.
    const auto is_finished = [this] { return unfinished_ == 0; };
    if (!spin_until(is_finished, 200us, relax_cpu)) finished_.sleep_until(is_finished);
  }

 private:
  // Guided self-scheduling: large claims of consecutive tasks keep prefetching effective, and small
  // final claims balance the load. The job's fields are read only after a claim, which prevents the
  // job from completing.
  void run_unclaimed_tasks() {
    for (int remaining = unclaimed_; remaining > 0;) {
      const int claim_size = 1 + remaining / (2 * thread_count_);
      if (!unclaimed_.compare_exchange_weak(remaining, remaining - claim_size)) continue;
      for (int i = 0; i < claim_size; ++i) task_(context_, task_count_ - remaining + i);
      if ((unfinished_ -= claim_size) == 0) finished_.notify_all();
      remaining = unclaimed_;
    }
  }

  // A wakeup costs as much as a small GEMV, so workers spin between the ops of a forward pass.
  void run_worker(int index) {
    const auto has_tasks = [this] { return unclaimed_ > 0; };
    const auto is_enabled = [&] { return index < thread_count_; };
    while (true) {
      if (!spin_until(has_tasks, 50us, relax_cpu) &&
          !spin_until(has_tasks, 450us, std::this_thread::yield)) {
        has_tasks_.sleep_until(has_tasks);
      }
      if (!is_enabled()) resized_.sleep_until(is_enabled);
      run_unclaimed_tasks();
    }
  }

  void (*task_)(const void*, int) = nullptr;
  const void* context_ = nullptr;
  int task_count_ = 0, started_count_ = 1;
  std::atomic<int> thread_count_{1}, unclaimed_{0}, unfinished_{0};
  std::mutex job_mutex_;
  Event has_tasks_, finished_, resized_;
};

// Never destroyed: a framework's threads can still be running ops while the process exits. A forked
// child has none of the workers, so it gets a new pool.
ThreadPool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; });
  return new ThreadPool;
}();

}  // namespace

void set_thread_count(int thread_count) { pool_size = thread_count; }

int get_thread_count() { return pool_size; }

void run_tasks(int count, void (*task)(const void*, int), const void* context) {
  if (count > 1 && pool_size > 1) return pool->run_job(count, task, context);
  for (int i = 0; i < count; ++i) task(context, i);
}

}  // namespace moe_core::cpu
