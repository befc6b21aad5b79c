"""MLX's GEMV kernels, read from the headers in the installed wheel."""

import re

from support.metal_emulator.toolchain import MLX

_KERNELS = MLX / "include/mlx/backend/metal/kernels"
_TYPES = {"bfloat16": "bfloat16_t", "float16": "half", "float32": "float"}

# What those kernels use from other headers. bfloat16 converts as it does in our shaders.
_PRELUDE = """
#include <metal_stdlib>
#define METAL_FUNC inline
#define MLX_MTL_CONST static constexpr
#define MLX_MTL_PRAGMA_UNROLL _Pragma("unroll")
#define SIMD_SIZE 32
#define select(a, b, condition) ((condition) ? (b) : (a))
#define make_uniform(a) (a)
#define simd_shuffle_down(a, lanes) simd_sum(a)
using namespace metal;
namespace metal { using ::isfinite, ::log2, ::round, ::signbit; float abs(float); }
template <typename T> using uniform = T;
typedef half float16_t;
struct bfloat16_t {
  ushort bits;
  bfloat16_t() = default;
  inline bfloat16_t(float value) : bits(as_type<uint>(value) >> 16) {}
  inline operator float() const { return as_type<float>((ushort2)(0, bits)); }
};
"""

# Like MLX's gather kernels, it offsets each array by the pair's expert.
_KERNEL = """
[[kernel]] void mlx_gemv(
    const device {weight}* weights [[buffer(0)]], const device {scale}* scales [[buffer(1)]],
    const device {T}* offsets [[buffer(2)]], const device {T}* x [[buffer(3)]],
    device {T}* y [[buffer(4)]], const device uint* ids [[buffer(5)]],
    const constant int* sizes [[buffer(6)]], const constant long* strides [[buffer(7)]],
    const constant float& alpha [[buffer(8)]],
    uint simd_index [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {{
  const uint3 block = (uint3)(get_group_id(0), get_group_id(1), get_group_id(2));
  const uint expert = ids[block.z];
  weights += expert * strides[0];
  scales += expert * strides[1];
  offsets += expert * strides[2];
  {call};
}}
"""
_SIZES = "sizes[0], sizes[1]"
_INDICES = "block, simd_index, lane"


def _read_definitions(header, *names):
    """Returns the header's top-level functions and structs that have one of `names`."""
    text = re.sub(r"//.*|\[\[.*?\]\]", "", (_KERNELS / header).read_text())
    definitions = re.findall(r"^(?:template|struct).*?^\};?$", text, re.DOTALL | re.MULTILINE)
    pattern = re.compile(rf"\b({'|'.join(names)})\s*(\(|$)")
    heads = (definition.partition("{")[0] for definition in definitions)
    source = "\n".join(
        d for d, head in zip(definitions, heads, strict=True) if pattern.search(head)
    )
    return source.replace("metal::isnan", "isnan")


def get_mlx_kernel(format, dtype):
    """Returns the source of MLX's kernel and the weights per iteration, or None if it has none."""
    T = _TYPES[dtype]
    common = ("get_pack_factor", "get_bytes_per_pack", "load_vector", "qdot")
    arguments = f"{T}, {format.group_size}, {format.bits}"
    if not format.is_quantized:
        source = _read_definitions("gemv.h", "DefaultAccT", "GEMVKernel")
        kernel = f"GEMVKernel<{T}, 4, 1, 1, 32, 4, 4, false>"
        scalars = f"{_SIZES}, sizes[2], alpha, alpha, sizes[3]"
        call = f"{kernel}::run(weights, x, x, y, {scalars}, 0, block, {_INDICES})"
        weight, scale, lane_weight_count = T, T, 4
    elif format.mode == "affine":
        source = _read_definitions("quantized.h", *common, "qmv_fast_impl")
        call = f"qmv_fast_impl<{arguments}>(weights, scales, offsets, x, y, {_SIZES}, {_INDICES})"
        weight, scale, lane_weight_count = "uint", T, {1: 32, 6: 8, 8: 8}.get(format.bits, 16)
    elif format.mode in ("mxfp4", "mxfp8", "nvfp4"):
        source = "static constexpr constant float F8E4M3_MAX = 448, F4E2M1_MAX = 6;\n"
        source += _read_definitions("fp4.h", "fp4_e2m1") + _read_definitions(
            "fp8.h", "fp8_e4m3", "fp8_e8m0"
        )
        source += _read_definitions(
            "fp_quantized.h", *common, "dequantize_scale", "Dequantize", "fp_qmv_fast_impl"
        )
        call = (
            f"fp_qmv_fast_impl<{arguments}, false>(weights, scales, 0, x, y, {_SIZES}, {_INDICES})"
        )
        weight, scale, lane_weight_count = "uint", "uchar", 64 // format.bits
    else:
        return None
    kernel = _KERNEL.format(T=T, weight=weight, scale=scale, call=call)
    return _PRELUDE + source + kernel, 4 * lane_weight_count
