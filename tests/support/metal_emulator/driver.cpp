// The emulator as the extension's Metal driver, and its C interface for Python.
#include "metal/driver.h"

#include <map>
#include <mutex>

#include "mlx/backend/cpu/encoder.h"
#include "runtime.h"

namespace mx = mlx::core;
using namespace mlx_moe::metal;

// Returns null and fills in `error` if the source does not compile.
using Compile = Kernel* (*)(const char* name, const char* source, char* error, size_t capacity);

// A dispatch, as the observer receives it before it runs. The observer may modify the grid or the
// bindings.
struct Launch {
  Kernel* kernel;
  uint32_t threadgroups, threads;
  Binding* bindings;
  size_t binding_count;
};
using Observe = void (*)(Launch*);

namespace {

struct Emulator : Driver {
  Compile compile = nullptr;
  Observe observe = nullptr;
  size_t bytes_read = 0;  // Counted only while observed.
  std::mutex mutex;
  std::map<std::string, Kernel*> kernels;

  Pipeline get_pipeline(const std::string& key, const std::string& name,
                        const std::function<std::string()>& source) override {
    {
      const std::lock_guard lock(mutex);
      if (kernels.contains(key)) return kernels[key];
    }
    // Python may switch threads while it compiles, so the lock is not held.
    char error[4096] = {};
    Kernel* kernel = compile(name.c_str(), source().c_str(), error, sizeof(error));
    if (!kernel) throw std::runtime_error(error);
    const std::lock_guard lock(mutex);
    return kernels[key] = kernel;
  }

  void encode(Dispatch dispatch, mx::Stream stream) override {
    constexpr size_t kMaxParameterBytes = 4096;
    if (dispatch.parameters.size() > kMaxParameterBytes)
      throw std::runtime_error("parameters are over 4 KB");
    std::vector<Binding> bindings;
    for (auto& [a, is_written] : dispatch.buffers) {
      bindings.push_back({a.data<char>(), a.data_size() * a.itemsize(), is_written});
    }
    dispatch.buffers.clear();  // As on a GPU, only `retain_scratch` keeps scratch alive.
    mx::cpu::get_command_encoder(stream).dispatch([this, dispatch, bindings]() mutable {
      bindings.push_back({dispatch.parameters.data(), dispatch.parameters.size(), false});
      Launch launch{static_cast<Kernel*>(dispatch.pipeline), dispatch.threadgroup_count,
                    dispatch.threads_per_threadgroup, bindings.data(), bindings.size()};
      if (observe) observe(&launch);
      bindings.resize(launch.binding_count);
      bytes_read +=
          run_kernel(*launch.kernel, bindings, launch.threadgroups, launch.threads, observe);
    });
  }

  void retain_scratch(mx::array scratch, mx::Stream stream) override {
    mx::cpu::get_command_encoder(stream).add_temporary(std::move(scratch));
  }
} emulator;

}  // namespace

extern "C" {

// Clears the kernel cache.
Driver* emulator_driver(Compile compile) {
  emulator.compile = compile;
  emulator.kernels.clear();
  return &emulator;
}

// Returns the bytes read since the last call.
size_t emulator_observe(Observe observe) {
  emulator.observe = observe;
  return std::exchange(emulator.bytes_read, 0);
}

// Returns the fault, or null.
const char* emulator_run(const Launch* launch) {
  static std::string fault;
  try {
    run_kernel(*launch->kernel, {launch->bindings, launch->bindings + launch->binding_count},
               launch->threadgroups, launch->threads);
    return nullptr;
  } catch (const std::runtime_error& error) {
    return (fault = error.what()).c_str();
  }
}
}
