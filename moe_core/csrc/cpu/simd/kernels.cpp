// Compiled once per instruction set, with MOE_KERNELS naming the table that it defines.
#include "cpu/kernels.h"

#include <cmath>
#include <numbers>

#include "cpu/simd/attention.h"
#include "cpu/simd/gemm.h"
#include "cpu/simd/rows.h"

namespace moe_core::cpu {
namespace {

MOE_INLINE inline F32 apply_nonlinearity(F32 g, const Activation& activation) {
  using enum Activation::Kind;
  switch (activation.kind) {
    case Silu:
      return g * sigmoid(g * activation.alpha);
    case Gelu: {
      const F32 z = g * (-1 / std::numbers::sqrt2_v<float>);
      return 0.5f * g * make_vector<float>([&](int i) { return ::erfcf(z[i]); });
    }
    case GeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u).
      return g * sigmoid((g + 0.044715f * g * g * g) * 1.5957691216f);
    case Relu:
      return clamp_min(g, 0);
    case Relu2:
      break;
  }
  return clamp_min(g, 0) * clamp_min(g, 0);
}

void pack_input(FloatPointer source, float factor, FloatPointer weight, const PackedRow& row) {
  pack_columns(row, 0, row.width, [&](int i) MOE_INLINE {
    const F32 x = load_floats(source, i, row.width);
    return weight.data ? x * factor * load_floats(weight, i, row.width) : x;
  });
}

void dequantize_tile(const WeightTile& tile, float* out) {
  TileKernels kernels = get_tile_kernels(tile);
  const Packing* packing = &get_packing(tile.format);
  if (packing->sum_block_size) {  // That decoder omits the offsets.
    const bool is_affine = tile.format.mode == FormatMode::Affine;
    kernels.decode_panel =
        is_affine ? decode_panel<AffineDecoder<4, 32>> : decode_panel<GroupDecoder<4>>;
    packing = is_affine ? &kPacking<AffineDecoder<4, 32>> : &kPacking<GroupDecoder<4>>;
  }
  constexpr int kChunkSize = Packing::kChunkSize;
  int positions[kChunkSize];
  for (int i = 0; i < kChunkSize; ++i) positions[packing->elements[i]] = i;
  Panel panel;
  for (int row = 0; row < tile.row_count; row += kPanelRows) {
    for (int first = 0; first < tile.column_count; first += kPanelColumns) {
      kernels.decode_panel(tile, row, first, panel);
      const unsigned count = std::min(kPanelColumns, tile.column_count - first);
      for (ptrdiff_t r = 0; r < std::min(kPanelRows, tile.row_count - row); ++r) {
        float* destination = out + (row + r) * tile.column_count + first;
        for (unsigned i = 0; i < count; ++i) {
          const unsigned position = i - i % kChunkSize + positions[i % kChunkSize];
          destination[i] = panel[position / kLanes][r][position % kLanes] *
                           (kernels.output_scale * packing->factors[position % kChunkSize]);
        }
      }
    }
  }
}

// Every activation maps zero to zero, so the padding of the row is zero.
void activate_and_pack(const Activation& activation, FloatPointer gate, FloatPointer up, int first,
                       int count, const PackedRow& row) {
  const float limit = activation.limit;
  pack_columns(row, first, count, [&](int i) MOE_INLINE {
    const F32 a = apply_nonlinearity(clamp_max(load_floats(gate.data ? gate : up, i, count), limit),
                                     activation);
    if (!gate.data) return a;
    return a *
           (clamp_min(clamp_max(load_floats(up, i, count), limit), -limit) + activation.up_offset);
  });
}

}  // namespace

constinit const KernelTable MOE_KERNELS = {
    kInstructionSet, pack_input,   activate_and_pack, multiply_tile, dequantize_tile,
    add_scaled,      dot,          store_row,         load_row,      compute_scores,
    scale_row,       convolve_row, update_state,      combine_rows,  compute_logsumexp,
    attend_prompt,   attend_decode};

}  // namespace moe_core::cpu
