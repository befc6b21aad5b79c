// What the decoders share: bit unpacking of codes, and conversion of group scales to fp32.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "cpu/simd/conversions.h"

namespace moe_core::cpu {
namespace {

struct DecoderDefaults {
  static constexpr bool kHasPartialBlocks = false;  // Whether a row can end within a K block.
  // Whether Scales::get_offsets supplies offsets that multiply the inputs' sums over each K block.
  static constexpr bool kUsesBlockSums = false;

  static constexpr float get_input_factor(int /*vector*/, int /*lane*/) { return 1; }
  static float get_output_scale(const WeightTile&) { return 1; }
};

constexpr float kE2M1Values[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};

// The element that a lane holds. A dot product permits any order, and with the two halves
// interleaved, 16 lanes extract 4-bit codes by shifting one broadcast pair of words.
template <int Bits>
constexpr int get_lane_element(int lane) {
  return kLanes == 16 && Bits == 4 ? lane / 2 + lane % 2 * 8 : lane;
}

// The power of two by which a code is scaled where it lies in its bytes.
template <int Bits>
constexpr int get_unshifted_factor(int v, int lane) {
  return 1 << (v * kLanes + lane) * Bits % 8;
}

// Moves the codes of a block's vector V to the low bits of their lanes. Higher bits are arbitrary.
template <int Bits, int BlockK, int V>
struct CodeUnpacker {
  static constexpr int kFirstBit = V * kLanes * Bits;
  static constexpr int kRequiredBits = kFirstBit % 8 + kLanes * Bits;
  static constexpr int kWindowBytes = kRequiredBits <= 32 ? 4 : kRequiredBits <= 64 ? 8 : 16;
  // Clamped so that the load stays within the block, and therefore within the tensor.
  static constexpr int kFirstByte = std::min(kFirstBit / 8, (BlockK * Bits) / 8 - kWindowBytes);
  static_assert(kFirstByte >= 0);

  static constexpr int get_bit_offset(int lane) {
    return kFirstBit + get_lane_element<Bits>(lane) * Bits - 8 * kFirstByte;
  }

  // False if, after the broadcast, every lane's code lies within that lane's word.
  static constexpr bool needs_byte_shuffle() {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int bit = get_bit_offset(lane);
      if (bit / 32 != lane % (kWindowBytes / 4) || bit % 32 + Bits > 32) return true;
    }
    return false;
  }

  static constexpr uint32_t get_shuffle_control(int lane) {
    const uint32_t byte = get_bit_offset(lane) / 8;
    return 0x80800000 | (get_bit_offset(lane) % 8 + Bits > 8 ? byte + 1 : 0x80) << 8 | byte;
  }

  // Each lane gets the one or two bytes that hold its code.
  MOE_INLINE static U32 gather_bytes(const char* block) {
    return shuffle_bytes(
        broadcast_bytes<kWindowBytes>(block + kFirstByte),
        make_vector<uint32_t>([](int lane) MOE_INLINE { return get_shuffle_control(lane); }));
  }

  // (code * scale + offset) * get_unshifted_factor, which avoids a slow variable shift. The packed
  // input must compensate.
  MOE_INLINE static F32 decode_unshifted(const char* block, F32 scale, F32 offset) {
    const I32 factors = make_vector<int32_t>(
        [](int lane) MOE_INLINE { return get_unshifted_factor<Bits>(V, lane); });
    const I32 codes = (I32)gather_bytes(block) & (factors * ((1 << Bits) - 1));
    return fma(__builtin_convertvector(codes, F32), scale,
               offset * __builtin_convertvector(factors, F32));
  }

  MOE_INLINE static U32 unpack_codes(const char* block) {
    if constexpr (Bits == 8) return load_bytes(block + V * kLanes);
    const U32 window = needs_byte_shuffle() ? gather_bytes(block)
                                            : broadcast_bytes<kWindowBytes>(block + kFirstByte);
    return window >> make_vector<uint32_t>([](int lane) MOE_INLINE {
             return get_bit_offset(lane) % (needs_byte_shuffle() ? 8 : 32);
           });
  }
};

// The last vector of each row, where a full load would pass the end of the tensor. Not inlined: a
// copy for every decoder and loop order would be most of the object code and of the compile time.
template <ScalarType Type>
__attribute__((noinline, cold)) void load_scale_tails(const RowView& source, int first_row,
                                                      int last_row, int row_count, int first,
                                                      int count, float factor, float* out,
                                                      int out_stride) {
  for (int r = 0; r < row_count; ++r) {
    const char* row = source.data + std::min(first_row + r, last_row) * source.stride;
    store(out + r * out_stride,
          load_as_fp32<Type>(row + first * get_byte_size(Type), count) * factor);
  }
}

// Prefetches as many bytes as are being loaded, for later rows.
MOE_INLINE inline void prefetch_scales(const char* scales, int byte_count) {
  for (int byte = 0; byte < byte_count; byte += 64) __builtin_prefetch(scales + 1024 + byte);
}

// One fp32 value per group, for R rows.
template <int R, int MaxGroups>
struct GroupScales {
  static constexpr int kCapacity = std::max(MaxGroups, kLanes);
  static_assert(kCapacity % kLanes == 0);

  alignas(F32) float values[R][kCapacity];

  // Loads groups [first, first + count), times `factor`. `rows` are consecutive, clamped to the
  // tile's last row.
  template <ScalarType Type>
  MOE_INLINE void load_groups(const RowView& source, const int (&rows)[R], int first, int count,
                              float factor = 1) {
    constexpr int kBytes = get_byte_size(Type);
    const auto get_address = [&](int r, int i) MOE_INLINE {
      return source.data + rows[r] * source.stride + (first + i) * kBytes;
    };
    prefetch_scales(get_address(0, 0), R * count * kBytes);
#pragma GCC unroll 1
    for (int i = 0; i < count; i += kLanes) {
      if (source.end - get_address(R - 1, i) < kLanes * kBytes) [[unlikely]] {
        return load_scale_tails<Type>(source, rows[0], rows[R - 1], R, first + i, count - i, factor,
                                      values[0] + i, kCapacity);
      }
      static_for<R>([&](auto r) MOE_INLINE {
        store(values[r] + i, load_as_fp32<Type>(get_address(r, i)) * factor);
      });
    }
  }

  MOE_INLINE void load_float_groups(const RowView& source, const int (&rows)[R], int first,
                                    int count, float factor = 1) {
    dispatch_float_type(source.type, [&](auto type) MOE_INLINE {
      this->template load_groups<type>(source, rows, first, count, factor);
    });
  }
};

// One 8-bit float scale per K block.
template <class Decoder, ScalarType ScaleType, int R, int MaxBlocks>
struct BlockScales {
  GroupScales<R, MaxBlocks> scales;

  MOE_INLINE void load_scales(const WeightTile& tile, const int (&rows)[R], int first_block,
                              int block_count) {
    scales.template load_groups<ScaleType>(tile.scales, rows, first_block, block_count);
  }

  MOE_INLINE Decoder get_decoder(int r, ptrdiff_t block) const {
    return Decoder::from_scale(scales.values[r][block]);
  }
};

}  // namespace
}  // namespace moe_core::cpu
