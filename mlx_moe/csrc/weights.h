// Weights in the layout that kernels read. moe_core has validated their shapes and dtypes.
#pragma once

#include <algorithm>
#include <optional>

#include "formats.h"
#include "mlx/ops.h"
#include "mlx/transforms.h"

namespace mlx_moe {

using namespace moe_core;

namespace mx = mlx::core;
using mx::array;
using OptionalArray = std::optional<array>;

inline bool has_supported_strides(const array& a) {
  return (a.shape(-1) == 1 || a.strides(-1) == 1) &&
         std::ranges::all_of(a.strides(), [](auto stride) { return stride >= 0; });
}

// Strides are known only after evaluation. Evaluating here also makes the result usable from any
// thread, unlike a lazy array that is bound to this thread's stream.
inline array prepare_weight(array a, bool has_expert_axis) {
  if (!has_expert_axis) a = mx::expand_dims(a, 0);
  if (a.is_tracer()) return mx::contiguous(a);
  mx::eval(a);
  if (has_supported_strides(a)) return a;
  a = mx::contiguous(a);
  mx::eval(a);
  return a;
}

// Every array has a leading expert axis. Once evaluated, its last axis is contiguous and its other
// strides are not negative.
struct Projection {
  Projection(Format format, array weight, OptionalArray scales, OptionalArray biases,
             OptionalArray global_scale, OptionalArray bias)
      : format(format),
        weight(prepare_weight(weight, weight.ndim() == 3)),
        scales(std::move(scales)),
        biases(std::move(biases)),
        global_scale(std::move(global_scale)),
        bias(std::move(bias)) {
    for (OptionalArray* a : {&this->scales, &this->biases, &this->global_scale, &this->bias}) {
      if (*a) *a = prepare_weight(**a, weight.ndim() == 3);
    }
  }

  Format format;
  array weight;
  OptionalArray scales, biases, global_scale, bias;
};

struct Experts {
  std::optional<Projection> gate;
  Projection up, down;
  Activation activation;
};

}  // namespace mlx_moe
