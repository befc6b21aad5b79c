// The interface between the host code and a GPU. The emulator implements it too.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "mlx/array.h"
#include "mlx/stream.h"

namespace mlx_moe::metal {

using Pipeline = void*;

struct Buffer {
  mlx::core::array data;
  bool is_written;
};

// Buffer i is bound at index i, and the parameters at the next one.
struct Dispatch {
  Pipeline pipeline;
  uint32_t threadgroup_count, threads_per_threadgroup;
  std::vector<Buffer> buffers;
  std::vector<char> parameters;
};

class Driver {
 public:
  virtual ~Driver() = default;

  // Returns the kernel `name` in `source()`, compiled once for each `key`. Throws if it does not
  // compile.
  virtual Pipeline get_pipeline(const std::string& key, const std::string& name,
                                const std::function<std::string()>& source) = 0;

  virtual void encode(Dispatch dispatch, mlx::core::Stream stream) = 0;

  // Keeps scratch alive until the work encoded so far has finished.
  virtual void retain_scratch(mlx::core::array scratch, mlx::core::Stream stream) = 0;
};

// Defined only in builds for macOS.
Driver& get_apple_driver();

}  // namespace mlx_moe::metal
