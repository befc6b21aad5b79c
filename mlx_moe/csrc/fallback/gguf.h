// The GGUF formats in terms of MLX's affine quantization, which has groups of at least 32.
#pragma once

#include "mlx/ops.h"
#include "weights.h"

namespace mlx_moe {

// Unsigned codes, with a float32 scale and offset per group of the format.
struct ExpandedWeights {
  mx::Stream s;
  int bits, group_size;
  array codes, scales, offsets{0.0f};

  ExpandedWeights(Format format, const array& weight, const array& stored_scales,
                  const OptionalArray& factors, mx::Stream stream)
      : s(stream),
        bits(format.bits),
        group_size(format.group_size),
        codes(weight),
        scales(stored_scales) {
    if (uses_iq4_table(format)) look_up_codes();
    if (format.mode == FormatMode::Iq4Nl) scales = mx::view(scales, mx::float16, s);
    if (has_minimums(format)) {
      const array packed = mx::view(scales, group_size == 16 ? mx::uint8 : mx::uint16, s);
      const auto parts = mx::divmod(packed, array(1 << group_size / 4, packed.dtype()), s);
      const auto pairs =
          mx::split(mx::view(mx::expand_dims(*factors, -1, s), mx::float16, s), 2, -1, s);
      scales = apply_factors(parts[1], pairs[0]);
      offsets = mx::negative(apply_factors(parts[0], pairs[1]), s);
      return;
    }
    scales = factors
                 ? apply_factors(scales, mx::view(mx::expand_dims(*factors, -1, s), mx::float16, s))
                 : mx::astype(scales, mx::float32, s);
    offsets = mx::multiply(scales, array(-float(1 << (bits - 1))), s);
  }

  array apply_factors(const array& integers, const array& factors) const {
    const array blocks = mx::unflatten(integers, -1, {-1, kFactorColumns / group_size}, s);
    return mx::flatten(mx::multiply(blocks, mx::astype(factors, mx::float32, s), s), -2, -1, s);
  }

  // Replaces each byte of two codes by their two values plus 128.
  void look_up_codes() {
    uint16_t pairs[256];
    for (int i = 0; i < 256; ++i)
      pairs[i] = (kIq4Values[i % 16] + 128) | (kIq4Values[i / 16] + 128) << 8;
    codes =
        mx::view(mx::take(array(pairs, {256}), mx::view(codes, mx::uint8, s), s), mx::uint32, s);
    bits = 8;
  }

  array dequantize() const {
    mx::Shape shape = scales.shape();
    shape.back() /= 32 / group_size;
    const array values = mx::dequantize(codes, mx::ones(shape, s), mx::zeros(shape, s), 32, bits,
                                        "affine", std::nullopt, mx::float32, s);
    const array groups = mx::unflatten(values, -1, {-1, group_size}, s);
    const array products = mx::multiply(groups, mx::expand_dims(scales, -1, s), s);
    return mx::flatten(mx::add(products, mx::expand_dims(offsets, -1, s), s), -2, -1, s);
  }

  // Groups of 16 take two matmuls: one for the even groups' columns of x, and one for the odd.
  array multiply(const array& x, const array& index, bool sorted) const {
    const auto multiply_groups = [&](const array& inputs, const array& a, const array& b) {
      return mx::gather_qmm(inputs, codes, a, b, std::nullopt, index, true, 32, bits, "affine",
                            std::nullopt, sorted, s);
    };
    if (group_size == 32) return multiply_groups(x, scales, offsets);
    const array columns = mx::bitwise_and(mx::arange(x.shape(-1), s), array(16), s);
    const auto multiply_half = [&](int half) {
      const auto select = [&](const array& a) {
        return mx::take(mx::unflatten(a, -1, {-1, 2}, s), half, -1, s);
      };
      const array inputs =
          mx::where(mx::equal(columns, array(16 * half), s), x, array(0, x.dtype()), s);
      return multiply_groups(inputs, select(scales), select(offsets));
    };
    return mx::add(multiply_half(0), multiply_half(1), s);
  }
};

}  // namespace mlx_moe
