#include "cpu/grouped_gemm.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/thread_pool.h"

namespace moe_core::cpu {
namespace {

constexpr int kCacheLineBytes = 64;

using MTile = TileSchedule::MTile;
using TileOutputs = float[kTileTokens][kTileRows];

constexpr size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }

RowView get_row_view(const TensorView& tensor, int slot, int first_row) {
  const ptrdiff_t itemsize = tensor.itemsize(), stride = tensor.strides[1] * itemsize;
  const char* expert = tensor.data + slot * tensor.strides[0] * itemsize;
  return {expert + first_row * stride, tensor.type, stride,
          expert + (tensor.shape(1) - 1) * stride + tensor.shape(2) * itemsize};
}

WeightTile get_weight_tile(const Context& ctx, const ProjectionInputs& projection, int slot,
                           int first_row, int max_rows = kTileRows) {
  const auto get_rows = [&](Input input) {
    return input ? get_row_view(ctx[input], slot, first_row) : RowView{};
  };
  const auto get_floats = [&](Input input, int offset) {
    if (!input) return FloatPointer{};
    return get_float_pointer(ctx[input], slot * ctx[input].strides[0] + offset);
  };
  return {.format = projection.format,
          .row_count = std::min(max_rows, get_output_dim(ctx, projection) - first_row),
          .column_count = get_input_dim(ctx, projection),
          .weight = get_rows(projection.weight),
          .scales = get_rows(projection.scales),
          .biases = get_rows(projection.biases),
          .global_scale = get_floats(projection.global_scale, 0),
          .bias = get_floats(projection.bias, first_row)};
}

// Calls body(m_tile, first_row) in parallel, for every M tile and every `tile_rows` weight rows.
template <class Body>
void for_each_tile(const TileSchedule& schedule, int row_count, int tile_rows, const Body& body) {
  const int n_tile_count = ceil_div(row_count, tile_rows);
  parallel_for(schedule.tiles().size() * n_tile_count, [&](int task) {
    body(schedule.tiles()[task / n_tile_count], task % n_tile_count * tile_rows);
  });
}

// Returns the number of weight rows in the tile.
int compute_tile(const Context& ctx, const ProjectionInputs& projection, const MTile& m_tile,
                 int first_row, const ScratchRows& packed, int pairs_per_row, TileOutputs& out,
                 int max_rows = kTileRows) {
  const float* rows[kTileTokens];
  std::ranges::transform(m_tile.pairs, rows,
                         [&](int pair) { return packed[pair / pairs_per_row]; });
  const WeightTile tile = get_weight_tile(ctx, projection, m_tile.slot, first_row, max_rows);
  ctx.kernels.multiply_tile(tile, rows, m_tile.pairs.size(), out);
  return tile.row_count;
}

float compute_inverse_rms(const Context& ctx, FloatPointer row, int width, float eps) {
  return 1 / std::sqrt(ctx.kernels.dot(row, row, width) / width + eps);
}

ScratchRows pack_inputs(const Context& ctx, const ProjectionInputs& projection, FloatPointer x,
                        int row_count, Norm norm = {}) {
  const int width = get_input_dim(ctx, projection);
  ScratchRows packed(ctx, row_count, width);
  for_each_row(row_count, width, [&](size_t row) {
    const FloatPointer source = x + row * width;
    const float factor = norm.weight.data ? compute_inverse_rms(ctx, source, width, norm.eps) : 1;
    ctx.kernels.pack_input(source, factor, norm.weight, {packed[row], projection.format, width});
  });
  return packed;
}

}  // namespace

// An odd number of cache lines prevents set conflicts between rows of power-of-two width.
ScratchRows::ScratchRows(const Context& ctx, size_t row_count, int width)
    : stride_(get_packed_capacity(width) | kCacheLineBytes / sizeof(float)),
      allocation_(ctx.allocator.allocate(row_count * stride_ * sizeof(float) + kCacheLineBytes)) {
  const auto address = reinterpret_cast<uintptr_t>(allocation_.get());
  data_ = reinterpret_cast<float*>(ceil_div(address, kCacheLineBytes) * kCacheLineBytes);
}

TileSchedule::TileSchedule(std::span<const int> slots) {
  for (int pair = 0; pair < std::ssize(slots); ++pair) {
    if (slots[pair] >= 0) sorted_pairs_.push_back(pair);
  }
  const auto get_slot = [&](int pair) { return slots[pair]; };
  std::ranges::stable_sort(sorted_pairs_, {}, get_slot);
  for (auto first = sorted_pairs_.begin(); first != sorted_pairs_.end();) {
    const int slot = slots[*first];
    const auto end = std::ranges::upper_bound(first, sorted_pairs_.end(), slot, {}, get_slot);
    // Equal sizes: a small last tile would decode every weight for only a few tokens.
    for (size_t remaining = ceil_div(end - first, kTileTokens); remaining > 0; --remaining) {
      const size_t size = (end - first) / remaining;
      tiles_.push_back({slot, {&*first, size}});
      first += size;
    }
  }
}

ScratchRows project_gate_up(const Context& ctx, const ExpertsInputs& experts,
                            const TileSchedule& schedule, FloatPointer x, int token_count,
                            int top_k) {
  const ScratchRows up_input = pack_inputs(ctx, experts.up, x, token_count);
  std::optional<ScratchRows> repacked;
  if (experts.gate && experts.gate->format != experts.up.format) {
    repacked.emplace(pack_inputs(ctx, *experts.gate, x, token_count));
  }
  const ScratchRows& gate_input = repacked ? *repacked : up_input;

  const int width = get_output_dim(ctx, experts.up);
  ScratchRows hidden(ctx, token_count * top_k, width);
  for_each_tile(schedule, width, kTileRows, [&](const MTile& m_tile, int row) {
    alignas(kCacheLineBytes) TileOutputs gate, up;
    const int row_count = compute_tile(ctx, experts.up, m_tile, row, up_input, top_k, up);
    if (experts.gate) compute_tile(ctx, *experts.gate, m_tile, row, gate_input, top_k, gate);
    for (size_t t = 0; t < m_tile.pairs.size(); ++t) {
      ctx.kernels.activate_and_pack(experts.activation,
                                    get_float_pointer(experts.gate ? gate[t] : nullptr),
                                    get_float_pointer(up[t]), row, row_count,
                                    {hidden[m_tile.pairs[t]], experts.down.format, width});
    }
  });
  return hidden;
}

void project_pairs(const Context& ctx, const ProjectionInputs& projection,
                   const TileSchedule& schedule, const ScratchRows& packed, OutputRows out) {
  // One token's dense layer has too few full tiles to balance across the threads.
  constexpr int kMinTileRows = 16, kMinTasksPerThread = 8;
  const int width = get_output_dim(ctx, projection);
  const bool has_few_tiles =
      schedule.tiles().size() * width / kTileRows < size_t{kMinTasksPerThread} * get_thread_count();
  const int tile_rows = has_few_tiles ? kMinTileRows : kTileRows;
  for_each_tile(schedule, width, tile_rows, [&](const MTile& m_tile, int row) {
    alignas(kCacheLineBytes) TileOutputs outputs;
    const int row_count = compute_tile(ctx, projection, m_tile, row, packed, 1, outputs, tile_rows);
    for (size_t t = 0; t < m_tile.pairs.size(); ++t) {
      const size_t offset = m_tile.pairs[t] * out.stride + row;
      if (out.scale != 1) ctx.kernels.scale_row(outputs[t], row_count, out.scale, {}, {});
      if (out.residual.data)
        ctx.kernels.add_scaled(out.residual + offset, 1, row_count, outputs[t]);
      ctx.kernels.store_row(outputs[t], row_count, out.type,
                            out.data + offset * get_byte_size(out.type));
    }
  });
}

void project_rows(const Context& ctx, const ProjectionInputs& projection, FloatPointer x,
                  int row_count, OutputRows out, Norm norm) {
  project_pairs(ctx, projection, TileSchedule(std::vector(row_count, 0)),
                pack_inputs(ctx, projection, x, row_count, norm), out);
}

void normalize_rows(const Context& ctx, FloatPointer x, size_t row_count, Norm norm,
                    OutputRows out) {
  constexpr int kBlockSize = 2048;
  const int width = out.stride;
  for_each_row(row_count, width, [&](size_t row) {
    const float factor = compute_inverse_rms(ctx, x + row * width, width, norm.eps);
    for (int first = 0; first < width; first += kBlockSize) {
      alignas(kCacheLineBytes) float block[kBlockSize];
      const int count = std::min(kBlockSize, width - first);
      const size_t offset = row * width + first;
      ctx.kernels.load_row(x + offset, count, block);
      ctx.kernels.scale_row(block, count, factor,
                            norm.weight.data ? norm.weight + first : norm.weight, {});
      ctx.kernels.store_row(block, count, out.type, out.data + offset * get_byte_size(out.type));
    }
  });
}

void eval(const Embed& op, const Context& ctx) {
  const TensorView& out = ctx.outputs[0];
  const size_t width = out.shape(-1), row_count = get_output_dim(ctx, op.table);
  for_each_row(ctx[op.ids].size(), width, [&](size_t token) {
    std::vector row(width + kRowMultiple, std::numeric_limits<float>::quiet_NaN());
    const int64_t id = load_integer(ctx[op.ids], token);
    if (const size_t index = id < 0 ? id + row_count : id; index < row_count) {
      WeightTile tile = get_weight_tile(ctx, op.table, 0, index);
      tile.row_count = 1;
      ctx.kernels.dequantize_tile(tile, row.data());
    }
    ctx.kernels.store_row(row.data(), width, out.type, out.data + token * width * out.itemsize());
  });
}

void eval(const Dequantize& op, const Context& ctx) {
  const size_t row_count = get_output_dim(ctx, op.projection),
               width = get_input_dim(ctx, op.projection);
  const size_t tile_count = ceil_div(row_count, kTileRows);
  parallel_for(get_expert_count(ctx, op.projection) * tile_count, [&](size_t task) {
    const size_t expert = task / tile_count, row = task % tile_count * kTileRows;
    ctx.kernels.dequantize_tile(
        get_weight_tile(ctx, op.projection, expert, row),
        ctx.outputs[0].data_as<float>() + (expert * row_count + row) * width);
  });
}

}  // namespace moe_core::cpu
