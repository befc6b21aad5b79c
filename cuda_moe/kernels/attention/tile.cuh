// Queries, keys or values in shared memory, and their MMA fragments.
#pragma once

#include "common/warp.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/mma.cuh"

// Two values in MMA registers: as stored for 16-bit dtypes, and as three bf16 terms for fp32.
template <class T>
using Operand = SplitBf16<sizeof(T) == 4 ? 3 : 1>;

// A 16 x 16 block: one A operand, or two B operands.
template <class T>
using Fragments = Operand<T>[2][2];

template <class T>
inline Operand<T> to_operand(float first, float second) {
  if constexpr (is_same_v<T, float16>) return {to_half2(first, second).term[0]};
  return split_bf16<sizeof(T) == 4 ? 3 : 1>(first, second);
}

template <class T, int Count = 2>
inline void multiply_fragments(Accumulator* acc, const Fragments<T>& a, const Fragments<T>& b) {
#pragma unroll
  for (int n = 0; n < Count; ++n) {
    if constexpr (is_same_v<T, float16>) {
      mma(acc[n], reinterpret_cast<const half2(&)[2][2]>(a), b[n]);
    } else {
      mma_with_promotion(acc[n], a, b[n]);
    }
  }
}

// Queries and weights are operand A, of which only 8 rows may be needed. Keys and values are
// operand B, and values are transposed.
enum class FragmentRole { rows, eight_rows, keys, values };

// Rows are cut into panels of 128 bytes, with wgmma's 128-byte swizzle. It also keeps ldmatrix free
// of bank conflicts.
template <class T, int Rows, int Width>
struct Tile {
  static constexpr int kLineBytes = 128, kRowBytes = Width * sizeof(T);
  static constexpr int kPanels = ceil_div(kRowBytes, kLineBytes), kPanelBytes = Rows * kLineBytes;

  alignas(16) char bytes[kPanels * kPanelBytes];

  static uint32 get_offset(uint32 row, uint32 byte) {
    return byte / kLineBytes * kPanelBytes + row * kLineBytes + (byte % kLineBytes ^ row % 8 * 16);
  }

  T* get_element(int row, int column) {
    return reinterpret_cast<T*>(bytes + get_offset(row, column * sizeof(T)));
  }

  // Starts copying from `get_row(row)`. Rows from `row_count` up to a multiple of `Granularity`
  // become zeros, because a masked key's weight of zero would not cancel a NaN.
  template <int Threads, int Granularity = Rows, class GetRow>
  void gather_rows(GetRow get_row, int row_count, bool skips_first_row = false) {
    const uint32 thread = threadIdx.x % Threads, byte = thread % 8 * 16;
#pragma unroll
    for (int first = 0; first < Rows; first += Threads / 8) {
      if (first > 0 && first % Granularity == 0 && first >= row_count) return;
      const uint32 row = first + thread / 8;
      const char* source = reinterpret_cast<const char*>(get_row(row)) + byte;
      if (first == 0 && skips_first_row && row == 0) continue;
      const uint32 destination =
          to_shared_address(bytes) + get_offset(thread / 8, byte) + first * kLineBytes;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        if (panel * kLineBytes + byte >= kRowBytes) continue;
        // The predicate form takes one instruction, where a source size takes several.
        asm volatile(
            "{ .reg .pred p; setp.ge.s32 p, %2, %3; cp.async.cg.shared.global [%0], [%1], 16, p; "
            "}" ::"r"(destination + panel * kPanelBytes),
            "l"(source + panel * kLineBytes), "r"(row), "r"(row_count)
            : "memory");
      }
    }
  }

  template <int Threads, int Granularity = Rows>
  void copy_rows(const T* first, int64 stride, int row_count, bool skips_first_row = false) {
    const T* own = first + threadIdx.x % Threads / 8 * stride;
    const auto get_row = [&](int) { return (own += Threads / 8 * stride) - Threads / 8 * stride; };
    gather_rows<Threads, Granularity>(get_row, row_count, skips_first_row);
  }

  // Loads the 16 x 16 block at `row` and `column`, which are multiples of 16. Columns past the
  // width are zeros.
  template <FragmentRole Role>
  void load_fragments(Fragments<T>& f, uint32 row, uint32 column) {
    constexpr bool kIsValues = Role == FragmentRole::values;
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int outer = i / 2 * 8 + get_quad_index(), inner = i % 2 * 8 + 2 * get_quad_lane();
        const auto load = [&](int k) {
          return *get_element(row + (kIsValues ? k : outer), column + (kIsValues ? outer : k));
        };
        f[i / 2][i % 2] = to_operand<T>(load(inner), load(inner + 1));
      }
    } else {
      // Each 8 lanes address one 8 x 8 matrix, in the order of the MMA's operand registers.
      constexpr bool kColumnsFirst = Role == FragmentRole::keys || Role == FragmentRole::eight_rows;
      const uint32 lane = get_lane_index(), halves[2] = {lane / 8 % 2, lane / 16},
                   byte = 2 * column;
      const uint32 own =
          get_offset(lane % 8 + 8 * halves[kColumnsFirst], 16 * halves[!kColumnsFirst]);
      const uint32 address = to_shared_address(bytes) + (own ^ byte % kLineBytes) +
                             row * kLineBytes + byte / kLineBytes * kPanelBytes;
      uint32 &a = f[0][0].term[0], &b = f[0][1].term[0], &c = f[1][0].term[0], &d = f[1][1].term[0];
      if constexpr (kIsValues) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                     : "r"(address)
                     : "memory");
      } else if constexpr (Role == FragmentRole::eight_rows) {
        ldmatrix_x2(a, b, address);
      } else {
        ldmatrix_x4(a, kColumnsFirst ? b : c, kColumnsFirst ? c : b, d, address);
      }
    }
    if (Role == FragmentRole::eight_rows) f[1][0] = f[1][1] = {};
    if (!kIsValues && column + 8 >= Width) f[0][1] = f[1][1] = {};
  }

  // wgmma's matrix descriptor, in units of 16 bytes: the address, the stride between panels, and
  // the stride between groups of 8 rows. Bit 62 selects the swizzle.
  uint64 get_descriptor(int row, int column) const {
    constexpr uint64 kLayout = 1ull << 62 | uint64(8 * kLineBytes / 16) << 32;
    return kLayout | (kPanelBytes / 16 << 16) + to_shared_address(bytes) / 16 +
                         get_offset(row, column * sizeof(T)) / 16;
  }
};
