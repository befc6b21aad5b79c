// The m16n8k16 tensor-core instruction. In the GEMMs, weights are operand A (16 rows) and tokens
// are operand B (8 columns), as in swap-AB kernels.
//
// Lane t of quad g holds rows g and g + 8 of A and column g of B, all at the same four K indices.
// It receives columns 2t and 2t + 1 of those two rows.
#pragma once

#include "common/packed.cuh"

constexpr int kMmaRows = 16, kMmaColumns = 8, kMmaK = 16;

// One lane's accumulator fragment: [row g or g + 8][column 2t or 2t + 1].
using Accumulator = float[2][2];

// Fragments go through shared memory as float4 in reductions across warps.
inline float4 to_float4(const Accumulator& acc) {
  return {acc[0][0], acc[0][1], acc[1][0], acc[1][1]};
}

inline void add_fragment(Accumulator& acc, float4 other) {
  acc[0][0] += other.x, acc[0][1] += other.y, acc[1][0] += other.z, acc[1][1] += other.w;
}

// Visits the cross terms of two split-bf16 operands, smallest first. It skips those below the
// precision of the wider operand.
template <int TermsA, int TermsB, class Visitor>
inline void for_each_cross_term(Visitor visit) {
#pragma unroll
  for (int i = TermsA - 1; i >= 0; --i) {
#pragma unroll
    for (int j = TermsB - 1; j >= 0; --j) {
      if (i + j < const_max(TermsA, TermsB)) visit(i, j);
    }
  }
}

#define MMA(type, i, j)                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                    \
      ".f32 "                                                                                   \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
      : "+f"(acc[0][0]), "+f"(acc[0][1]), "+f"(acc[1][0]), "+f"(acc[1][1])                      \
      : "r"(a[0][0].term[i]), "r"(a[1][0].term[i]), "r"(a[0][1].term[i]), "r"(a[1][1].term[i]), \
        "r"(b[0].term[j]), "r"(b[1].term[j]))

// `a` is [row][K half], and `b` is [K half].
template <int TermsA, int TermsB>
inline void mma(Accumulator& acc, const SplitBf16<TermsA> (&a)[2][2],
                const SplitBf16<TermsB> (&b)[2]) {
  for_each_cross_term<TermsA, TermsB>([&](int i, int j) { MMA("bf16", i, j); });
}

// With an fp16 `a`, the registers of `b` hold fp16 too.
inline void mma(Accumulator& acc, const half2 (&a)[2][2], const SplitBf16<1> (&b)[2]) {
  MMA("f16", 0, 0);
}
#undef MMA

// `mma` for an accumulator that spans all of K. Tensor cores truncate when they accumulate, which
// is too inaccurate for fp32 inputs, so those are accumulated on CUDA cores (promotion).
template <class A, int TermsB>
inline void mma_with_promotion(Accumulator& acc, const A (&a)[2][2],
                               const SplitBf16<TermsB> (&b)[2]) {
  if constexpr (TermsB < 3) {
    mma(acc, a, b);
  } else {
    Accumulator partial = {};
    mma(partial, a, b);
    add_fragment(acc, to_float4(partial));
  }
}

inline void ldmatrix_x2(uint32& r0, uint32& r1, uint32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(r0), "=r"(r1)
               : "r"(address)
               : "memory");
}

inline void ldmatrix_x4(uint32& r0, uint32& r1, uint32& r2, uint32& r3, uint32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r0), "=r"(r1), "=r"(r2), "=r"(r3)
               : "r"(address)
               : "memory");
}
