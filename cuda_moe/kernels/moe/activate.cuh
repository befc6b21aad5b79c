// out = activation(gate, up), or activation(up) without a gate. One thread per element.
#pragma once

#include "common/activation.cuh"

template <class Config>
struct Activate {
  using Activation = typename Config::Activation;

  const typename Config::Gate* gate;
  const typename Config::Up* up;
  int64 count;
  typename Config::Out* out;

  void run() const {
    const int64 i = int64(blockIdx.x) * Config::kThreads + threadIdx.x;
    if (i >= count) return;
    float value;
    if constexpr (is_present_v<typename Config::Gate>) {
      value = apply_activation<Activation>(to_float(gate[i]), to_float(up[i]));
    } else {
      value = apply_activation<Activation>(to_float(up[i]));
    }
    out[i] = from_float<typename Config::Out>(value);
  }
};
