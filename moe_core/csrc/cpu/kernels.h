// Single-threaded SIMD kernels, as one function table per instruction set.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "operations.h"

namespace moe_core::cpu {

// The largest tile that `multiply_tile` accepts.
inline constexpr int kTileRows = 64;
inline constexpr int kTileTokens = 48;

inline constexpr int kRowMultiple = 32, kSegmentColumns = 512;

// An input row in fp32, zero-padded to a multiple of kRowMultiple. The format of the weights that
// multiply it determines the order of its elements, and may add sums to each segment of columns.
struct PackedRow {
  float* data;
  Format format;
  int width;
};

constexpr int ceil_to_multiple(int value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

constexpr int get_packed_capacity(int width) {
  return ceil_to_multiple(width, kRowMultiple) +
         ceil_to_multiple(width, kSegmentColumns) / kRowMultiple;
}

// Points to bfloat16, float16 or float32 values, with any alignment.
struct FloatPointer {
  const char* data = nullptr;
  ScalarType type = ScalarType::Float32;

  FloatPointer operator+(size_t count) const { return {data + count * get_byte_size(type), type}; }
};

struct RowView {
  const char* data = nullptr;
  ScalarType type = ScalarType::Float32;
  ptrdiff_t stride = 0;       // In bytes.
  const char* end = nullptr;  // The end of the expert's last row, which bounds vector loads.
};

// Consecutive rows of one expert. Only the format's decoder interprets the three scale operands.
struct WeightTile {
  Format format;
  int row_count, column_count;
  RowView weight, scales, biases;
  FloatPointer global_scale, bias;
};

// The delta-rule update of one head for one token. The state is [value_dim, key_dim].
struct DeltaStep {
  const float *q, *k, *v;
  float decay, beta;
  int key_dim, value_dim;
  FloatPointer state;
  char* next_state;  // Same scalar type as `state`, and may be its memory.
};

// output[j] = the sum over i of factors[i][j] * rows[i]
struct LinearCombination {
  static constexpr int kMaxInputs = 10, kMaxOutputs = 8;
  int input_count = 0, output_count;
  FloatPointer rows[kMaxInputs];
  float factors[kMaxInputs][kMaxOutputs];
};

struct AttentionTile;

// Every `float*` row has a capacity that is a multiple of kRowMultiple.
struct KernelTable {
  const char* name;

  // Packs `source`, times factor * weight if `weight` is not null.
  void (*pack_input)(FloatPointer source, float factor, FloatPointer weight, const PackedRow&);

  // Packs activation(gate, up) as columns [first, first + count), where `first` is a multiple of
  // kTileRows. `gate` is null for an ungated MLP.
  void (*activate_and_pack)(const Activation&, FloatPointer gate, FloatPointer up, int first,
                            int count, const PackedRow&);

  // out[t][r] = dequantize(row r) . packed[t] + bias[r]. Batch-invariant: a token's result is
  // bitwise identical for every `token_count`.
  void (*multiply_tile)(const WeightTile&, const float* const* packed, int token_count,
                        float (*out)[kTileRows]);

  // Writes the weights as consecutive rows.
  void (*dequantize_tile)(const WeightTile&, float* out);

  // sum += factor * source.
  void (*add_scaled)(FloatPointer source, float factor, int count, float* sum);

  float (*dot)(FloatPointer a, FloatPointer b, int count);

  void (*store_row)(const float* source, int count, ScalarType type, char* destination);

  void (*load_row)(FloatPointer source, int count, float* row);

  void (*compute_scores)(Scoring, FloatPointer logits, int count, float* scores);

  // row *= factor * norm_weight * silu(gate); `norm_weight` and `gate` may be null.
  void (*scale_row)(float* row, int count, float factor, FloatPointer norm_weight,
                    FloatPointer gate);

  // row = silu(the sum over taps of inputs[tap] * weights[tap])
  void (*convolve_row)(const float* const* inputs, const float* const* weights, int tap_count,
                       int count, float* row);

  // Writes `next_state`, and row = next_state . q, computed before the state is rounded.
  void (*update_state)(const DeltaStep&, float* row);

  // Writes the outputs as consecutive rows of `count` values.
  void (*combine_rows)(const LinearCombination&, int count, ScalarType type, char* destination);

  float (*compute_logsumexp)(FloatPointer source, int count);
  void (*attend_prompt)(const AttentionTile&);
  void (*attend_decode)(const AttentionTile&);
};

extern const KernelTable baseline_kernels, avx2_kernels, avx512_kernels;

// The compiled instruction sets that this processor supports, best first. These three functions
// throw std::runtime_error if there is none.
std::vector<std::string> get_instruction_sets();

void select_kernels(const std::string& instruction_set);
const KernelTable& get_kernels();

}  // namespace moe_core::cpu
