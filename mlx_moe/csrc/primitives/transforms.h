// MLX's function transformations (vjp, jvp, vmap) of an operation, for every backend.
#pragma once

#include <algorithm>
#include <numeric>

#include "fallback/fallback.h"
#include "mlx/ops.h"
#include "mlx/transforms.h"

namespace mlx_moe {

using Indices = std::vector<int>;

inline mx::Shape concatenate_shapes(mx::Shape head, const mx::Shape& tail, int tail_start = 0) {
  head.insert(head.end(), tail.begin() + tail_start, tail.end());
  return head;
}

inline Arrays to_arrays(Arrays arrays) { return arrays; }
inline Arrays to_arrays(array a) { return {std::move(a)}; }

// Every operation treats tokens independently. Its first `token_input_count` inputs and all its
// outputs begin with the same `token_axis_count` axes; the other inputs are common to all tokens.
struct Signature {
  int token_input_count = 0;
  int token_axis_count = 0;
  std::vector<mx::Shape> output_row_shapes;  // The output shapes after the token axes.
  std::vector<mx::Dtype> dtypes;
  bool takes_views = false;  // Whether the kernel reads strided inputs, with one token axis.
  int updated_count = 0;     // The kernel updates this many leading inputs, as its last outputs.
  // The inputs after the per-token ones, if they are not part of the graph: see apply_op.
  std::shared_ptr<const Arrays> constants;

  mx::Shape get_token_shape(const Arrays& inputs) const {
    const mx::Shape& first = inputs[0].shape();
    return mx::Shape(first.begin(), first.begin() + token_axis_count);
  }

  std::vector<mx::Shape> get_output_shapes(const Arrays& inputs) const {
    std::vector<mx::Shape> shapes = output_row_shapes;
    for (mx::Shape& shape : shapes) shape = concatenate_shapes(get_token_shape(inputs), shape);
    return shapes;
  }
};

inline bool are_all_empty(const std::vector<mx::Shape>& shapes) {
  return std::ranges::all_of(shapes, [](auto& shape) { return std::ranges::count(shape, 0) > 0; });
}

template <class Op>
struct Transformable {
  Op op;
  Signature signature;
  mx::Stream s;

  // Calls build_chunk on chunks of the flattened tokens, which bounds the size of temporaries.
  Arrays build_in_chunks(const Arrays& inputs, const auto& build_chunk) const {
    constexpr int kChunkTokens = 2048;
    const std::vector<mx::Shape> shapes = signature.get_output_shapes(inputs);
    const mx::Shape token_dims = signature.get_token_shape(inputs);
    const int token_count = std::reduce(token_dims.begin(), token_dims.end(), 1, std::multiplies());
    Arrays outputs;
    if (are_all_empty(shapes)) {
      for (size_t i = 0; i < shapes.size(); ++i) {
        outputs.push_back(mx::zeros(shapes[i], signature.dtypes[i], s));
      }
      return outputs;
    }

    Arrays flat = inputs, chunk = inputs;
    for (int i = 0; i < signature.token_input_count; ++i) {
      flat[i] = mx::reshape(
          inputs[i],
          concatenate_shapes({token_count}, inputs[i].shape(), signature.token_axis_count), s);
    }
    std::vector<Arrays> output_chunks(shapes.size());
    for (int first = 0; first < token_count; first += kChunkTokens) {
      for (int i = 0; i < signature.token_input_count; ++i) {
        mx::Shape start(flat[i].ndim(), 0), stop = flat[i].shape();
        start[0] = first;
        stop[0] = std::min(token_count, first + kChunkTokens);
        chunk[i] = mx::slice(flat[i], start, stop, s);
      }
      const Arrays chunk_outputs = to_arrays(build_chunk(Inputs{chunk}));
      for (size_t i = 0; i < shapes.size(); ++i) {
        output_chunks[i].push_back(mx::astype(chunk_outputs[i], signature.dtypes[i], s));
      }
    }
    for (size_t i = 0; i < shapes.size(); ++i) {
      outputs.push_back(
          mx::reshape(mx::concatenate(std::move(output_chunks[i]), 0, s), shapes[i], s));
    }
    return outputs;
  }

  Arrays build_fallback_graph(const Arrays& inputs) const {
    if constexpr (std::is_same_v<Op, RmsNorm>) {  // It has no temporaries, and takes any rank.
      return {mx::astype(build_fallback(op, Inputs{inputs}, s), signature.dtypes[0], s)};
    }
    return build_in_chunks(inputs, [&](Inputs chunk) { return build_fallback(op, chunk, s); });
  }

  Arrays vjp(const Arrays& primals, const Arrays& cotangents, const Indices& argnums) const {
    Indices float_indices;
    for (int i = 0; i < std::ssize(signature.dtypes); ++i) {
      if (mx::issubdtype(signature.dtypes[i], mx::floating)) float_indices.push_back(i);
    }
    const auto function = [&](const Arrays& arguments) {
      return select_arrays(make_partial_function(primals, argnums)(arguments), float_indices);
    };
    return mx::vjp(function, select_arrays(primals, argnums),
                   select_arrays(cotangents, float_indices))
        .second;
  }

  Arrays jvp(const Arrays& primals, const Arrays& tangents, const Indices& argnums) const {
    return mx::jvp(make_partial_function(primals, argnums), select_arrays(primals, argnums),
                   tangents)
        .second;
  }

  // Moves the mapped axis of each input to the front, as one more token axis.
  Arrays fold_vmap_axis(Arrays inputs, const Indices& axes) const {
    int size = 0;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (axes[i] < 0) continue;
      if (i >= signature.token_input_count) {
        throw std::invalid_argument(std::string("[") + Op::kName +
                                    "] vmap supports per-token arrays, not weights or slot maps.");
      }
      size = inputs[i].shape(axes[i]);
    }
    for (int i = 0; i < signature.token_input_count; ++i) {
      array& a = inputs[i];
      a = mx::contiguous(axes[i] < 0 ? mx::broadcast_to(a, concatenate_shapes({size}, a.shape()), s)
                                     : mx::moveaxis(a, axes[i], 0, s),
                         false, s);
    }
    return inputs;
  }

 private:
  static Arrays select_arrays(const Arrays& arrays, const Indices& argnums) {
    Arrays selected;
    for (int i : argnums) selected.push_back(arrays[i]);
    return selected;
  }

  // The fallback as a function of the inputs at `argnums`.
  std::function<Arrays(const Arrays&)> make_partial_function(const Arrays& primals,
                                                             const Indices& argnums) const {
    return [this, &primals, &argnums](const Arrays& arguments) {
      Arrays inputs = primals;
      for (size_t i = 0; i < argnums.size(); ++i) inputs[argnums[i]] = arguments[i];
      return build_fallback_graph(inputs);
    };
  }
};

}  // namespace mlx_moe
