// Four consecutive values in 64 bits, with fp16's precision and fp32's range up to 2^118.
//
// A shared power of two scales the largest magnitude below 2^-8, which frees the top two bits of
// each fp16 exponent. Those eight bits store the shared exponent. A value below 2^-5 of the largest
// loses precision, and one NaN makes all four NaN.
#pragma once

#include "common/packed.cuh"

struct SharedExponentHalf4 {
  // The element type that selects this encoding: a quarter of the 64 bits.
  using Element = int16;
  static constexpr uint32 kExponentMask = 0x60006000;

  static void pack(const float* values, uint32* words) {
    float amax = fabsf(values[0]);
#pragma unroll
    for (int i = 1; i < 4; ++i) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(amax) : "f"(fabsf(values[i])));
    }
    const uint32 amax_exponent = __float_as_uint(amax) >> 23;
    const uint32 exponent = amax_exponent < 245 ? amax_exponent + 9 : 255;
    const float inverse = invert_power_of_two(__uint_as_float(exponent << 23));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const half2 scaled = to_half2(values[2 * i] * inverse, values[2 * i + 1] * inverse);
      // The multiply copies the exponent to bits 13 and 27, so the mask takes its bits 0-1 and 2-3.
      words[i] = scaled.term[0] & ~kExponentMask | (exponent >> 4 * i) * 0x08002000 & kExponentMask;
    }
  }

  static float unpack(const uint32* words, int i) {
    // The multiply gathers the four exponent bits of a word at bit 27.
    const auto get_nibble = [&](int word) {
      return (words[word] & kExponentMask) * 0x4001 >> 27 & 15;
    };
    const uint16 bits = (words[i / 2] & ~kExponentMask) >> i % 2 * 16;
    return to_float(float16{bits}) * to_float(e8m0{uint8(get_nibble(0) | get_nibble(1) << 4)});
  }
};
