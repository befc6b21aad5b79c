// The intermediate between the two GEMV kernels for fp16 activations. A row stores its values in
// fp16, followed by one bf16 power-of-two scale per 16 values. It has the pitch of an fp32 row.
#pragma once

#include "common/registers.cuh"
#include "common/warp.cuh"
#include "ptx/mma.cuh"

struct BlockScaledHalf {
  uint16 storage[2];

  // A block's amax is stored this far below fp16's limit, and the block with the largest scale is
  // multiplied by as much on load. Small values and small blocks thus share fp16's range evenly.
  static constexpr float kHeadroom = 128;

  // Collective over the first 16 lanes, with one column each.
  template <int Width>
  static void store(BlockScaledHalf* row, int column, float value) {
    static_assert(Width % kMmaRows == 0);
    const uint32 amax = __reduce_max_sync(0xffff, __float_as_uint(fabsf(value)));
    const float normalizer = get_fp16_normalizer(__uint_as_float(amax)) / kHeadroom;
    uint16* elements = reinterpret_cast<uint16*>(row);
    elements[column] = from_float<float16>(value * normalizer).bits;
    if (get_lane_index() == 0) {
      elements[Width + column / kMmaRows] = __float_as_uint(invert_power_of_two(normalizer)) >> 16;
    }
  }

  // Two adjacent blocks.
  struct Chunk {
    WordArray<kMmaRows> values;
    bfloat162 scales;

    template <int Width, class Predicate>
    void load(const BlockScaledHalf* row, int column, Predicate predicate) {
      values = load_from_row<4 * kMmaRows, 2 * Width>(row, 2 * column, predicate);
      const auto* row_scales = reinterpret_cast<const uint16*>(row) + Width;
      scales =
          load_from_row<4, Width / 8>(row_scales, column / 8, [](int) { return true; }).word[0];
    }

    // Rescales the values of all lanes to one common scale, and returns that scale.
    float rescale_across_warp() {
      const uint32 lane_max = __float_as_uint(fmaxf(low_to_float(scales), high_to_float(scales)));
      const float common = __uint_as_float(__reduce_max_sync(~0u, lane_max)) / kHeadroom;
#pragma unroll
      for (int i = 0; i < kMmaRows; ++i) {
        const float scale = i < kMmaRows / 2 ? low_to_float(scales) : high_to_float(scales);
        const float ratio = scale * invert_power_of_two(common);
        values.word[i] = half2_mul({values.word[i]}, to_half2(ratio, ratio)).term[0];
      }
      return common;
    }
  };
};
