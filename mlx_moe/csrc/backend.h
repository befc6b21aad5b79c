// Backend selection.
#pragma once

#include <atomic>
#include <utility>

#include "metal/driver.h"
#include "mlx/device.h"

namespace mlx_moe {

// Fallback is requested by the caller. None is a device without kernels, which also runs the
// fallback.
enum class Backend { Cpu, Metal, Fallback, None };

inline bool has_kernels(Backend backend) {
  return backend == Backend::Cpu || backend == Backend::Metal;
}

// Makes this thread's ops use the fallback on every device.
inline thread_local bool is_fallback_forced = false;

// If set, CPU streams use the Metal backend through this driver.
inline std::atomic<metal::Driver*> metal_emulator = nullptr;

// The driver of the Metal backend, or null.
inline metal::Driver* get_metal_driver() {
#if defined(__APPLE__)
  if (!metal_emulator) return &metal::get_apple_driver();
#endif
  return metal_emulator;
}

inline Backend get_backend(const mlx::core::Device& device) {
  if (is_fallback_forced) return Backend::Fallback;
  if (device.type == mlx::core::Device::cpu) return metal_emulator ? Backend::Metal : Backend::Cpu;
  return get_metal_driver() ? Backend::Metal : Backend::None;
}

}  // namespace mlx_moe
