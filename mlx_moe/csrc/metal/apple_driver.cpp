#include "metal/driver.h"
#include "mlx/backend/metal/device.h"
#include "mlx/backend/metal/utils.h"

namespace mlx_moe::metal {
namespace {

namespace mx = mlx::core;

class AppleDriver : public Driver {
 public:
  Pipeline get_pipeline(const std::string& key, const std::string& name,
                        const std::function<std::string()>& source) override {
    mx::metal::Device& device = mx::metal::device(mx::Device::gpu);
    return device.get_kernel(name, device.get_library(key, source));
  }

  void encode(Dispatch dispatch, mx::Stream stream) override {
    auto* pipeline = static_cast<MTL::ComputePipelineState*>(dispatch.pipeline);
    const MTL::Size threadgroup(dispatch.threads_per_threadgroup, 1, 1);
    // Register pressure can lower a pipeline's limit, and Metal then silently skips the dispatch.
    mx::check_kernel_threadgroup_size(pipeline, threadgroup, "mlx_moe");

    mx::metal::CommandEncoder& encoder = mx::metal::get_command_encoder(stream);
    encoder.set_compute_pipeline_state(pipeline);
    int index = 0;
    for (Buffer& buffer : dispatch.buffers) {
      // MLX derives the barriers between dispatches from these calls.
      if (buffer.is_written) {
        encoder.set_output_array(buffer.data, index++);
      } else {
        encoder.set_input_array(buffer.data, index++);
      }
    }
    encoder.set_vector_bytes(dispatch.parameters, index);
    encoder.dispatch_threadgroups(MTL::Size(dispatch.threadgroup_count, 1, 1), threadgroup);
  }

  void retain_scratch(mx::array scratch, mx::Stream stream) override {
    mx::metal::get_command_encoder(stream).add_temporary(std::move(scratch));
  }
};

}  // namespace

Driver& get_apple_driver() {
  static AppleDriver driver;
  return driver;
}

}  // namespace mlx_moe::metal
