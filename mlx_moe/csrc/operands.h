// The MLX arrays of a call, indexed by the operands of an operation in operations.h.
#pragma once

#include <vector>

#include "attention_operations.h"
#include "weights.h"

namespace mlx_moe {

using Arrays = std::vector<array>;

struct Inputs {
  const Arrays& arrays;

  const array& operator[](Input input) const { return arrays[input.index]; }
  OptionalArray find(Input input) const {
    return input ? OptionalArray((*this)[input]) : std::nullopt;
  }
};

struct Outputs {
  Arrays& arrays;

  array& operator[](Output output) const { return arrays[output.index]; }
  OptionalArray find(Output output) const {
    return output ? OptionalArray((*this)[output]) : std::nullopt;
  }
  // For operations with one output.
  operator array&() const { return arrays.front(); }
};

}  // namespace mlx_moe
