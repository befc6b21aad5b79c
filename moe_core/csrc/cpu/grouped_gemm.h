// Multithreaded grouped GEMM: each (token, expert) pair is multiplied by its expert's weights.
#pragma once

#include <span>
#include <vector>

#include "cpu/eval.h"

namespace moe_core::cpu {

// Uninitialized fp32 rows with the padding and alignment of packed inputs.
class ScratchRows {
 public:
  ScratchRows(const Context& ctx, size_t row_count, int width);
  float* operator[](size_t row) const { return data_ + row * stride_; }
  size_t stride() const { return stride_; }

 private:
  size_t stride_;
  std::shared_ptr<void> allocation_;
  float* data_;
};

// Pairs sorted by expert and divided into M tiles of at most kTileTokens.
class TileSchedule {
 public:
  struct MTile {
    int slot;
    std::span<const int> pairs;
  };

  // Pair i uses expert slots[i], and is skipped if that is negative.
  explicit TileSchedule(std::span<const int> slots);
  TileSchedule(const TileSchedule&) = delete;

  const std::vector<MTile>& tiles() const { return tiles_; }

 private:
  std::vector<int> sorted_pairs_;
  std::vector<MTile> tiles_;
};

// Receives residual + scale * result. `residual` may be null, and has the same stride.
struct OutputRows {
  char* data;
  ScalarType type;
  size_t stride;  // In elements.
  float scale = 1;
  FloatPointer residual = {};
};

struct Norm {
  FloatPointer weight;  // May be null.
  float eps;
};

// out[row] = rms_norm(x[row]), for rows of `out.stride` elements.
void normalize_rows(const Context&, FloatPointer x, size_t row_count, Norm, OutputRows out);

// Returns activation(gate(x[pair / top_k]), up(x[pair / top_k])) for each pair, packed for the down
// projection.
ScratchRows project_gate_up(const Context&, const ExpertsInputs&, const TileSchedule&,
                            FloatPointer x, int token_count, int top_k);

// out[pair] = projection(packed[pair])
void project_pairs(const Context&, const ProjectionInputs&, const TileSchedule&,
                   const ScratchRows& packed, OutputRows out);

// out[row] = projection(x[row]), for a projection with one matrix. If `norm` has a weight, it
// applies to x, without rounding.
void project_rows(const Context&, const ProjectionInputs&, FloatPointer x, int row_count,
                  OutputRows out, Norm norm = {});

}  // namespace moe_core::cpu
