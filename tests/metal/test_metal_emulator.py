"""The emulator runs a kernel that is known to work on Apple GPUs, and detects invalid ones."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support import metal_emulator
from support.cases import F32, make_normal

pytestmark = pytest.mark.emulator

HEADER = "#include <metal_stdlib>\nusing namespace metal;\n"


def read_mlx_softmax_source():
    """Returns MLX's softmax kernel, with the definitions that it needs from other headers."""
    limits = """
        #define SOFTMAX_N_READS 4
        inline uint ceildiv(uint a, uint b) { return (a + b - 1) / b; }
        template <typename T> struct Limits {
          static constexpr T min = -__builtin_inff(), finite_min = -__FLT_MAX__;
        };
    """
    kernels = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"
    return HEADER + limits + (kernels / "softmax.h").read_text()


def run_softmax(source, x):
    out = np.empty_like(x)
    inputs = {0: x, 2: np.int32([x.shape[1]])}
    metal_emulator.run_kernel("softmax_single_row<float>", source, inputs, {1: out}, len(x), 256)
    return out


def test_mlx_softmax_kernel_matches_mlx(rng):
    x = make_normal(rng, 5, 1001, dtype=F32)
    np.testing.assert_allclose(
        run_softmax(read_mlx_softmax_source(), x), mx.softmax(mx.array(x), -1), rtol=1e-5
    )


@pytest.mark.parametrize("barrier_index", range(5))
def test_missing_barrier_is_detected(rng, barrier_index):
    barrier = "threadgroup_barrier(mem_flags::mem_threadgroup);"
    parts = read_mlx_softmax_source().split(barrier)
    source = barrier.join(parts[: barrier_index + 1]) + barrier.join(parts[barrier_index + 1 :])
    with pytest.raises(RuntimeError, match="depends on the order"):
        run_softmax(source, make_normal(rng, 2, 1001, dtype=F32))


def run_sample(body, threads=64, threadgroups=1):
    source = f"""{HEADER}
        [[kernel]] void sample(
            const device float* in [[buffer(0)]],
            device float* out [[buffer(1)]],
            uint i [[thread_position_in_grid]]) {{
          {body}
        }}
    """
    out = np.zeros(64, F32)
    metal_emulator.run_kernel(
        "sample", source, {0: np.arange(64, dtype=F32)}, {1: out}, threadgroups, threads
    )
    return out


FAULTS = {
    "a load is out of bounds": "out[i] = in[i + 1];",
    "a store is outside": "out[int(i) - 1] = 0;",
    "outside the writable buffers": "((device float*)in)[i] = 0;",
    "misaligned": "out[i] = *(const device float*)((const device uchar*)in + 2);",
    "an access is misaligned": "out[i] = (*(const device float4*)((size_t)in | 4))[0];",
    "array index is out of bounds": "float local[4] = {}; out[i] = local[i];",
    "shift is out of range": "out[i] = 1u << i;",
    "product overflows": "out[i] = int(i) * 100000000;",
    "over 32 KB": "threadgroup float big[8193]; out[i] = big[i];",
    "only some threads": "if (i < 32) threadgroup_barrier(mem_flags::mem_threadgroup);",
    "only some lanes reached": "if (i % 2) out[i] = simd_sum(in[i]);",
    "depends on the order": "out[0] = in[i];",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_detected(fault):
    with pytest.raises(RuntimeError, match=fault):
        run_sample(FAULTS[fault])


def test_grid_limits_are_enforced():
    with pytest.raises(RuntimeError, match="1 to 1024 threads"):
        run_sample("", threads=1025)
    with pytest.raises(RuntimeError, match="a grid must have"):
        run_sample("", threads=1024, threadgroups=2**22)


def test_outputs_and_threadgroup_memory_start_as_nan():
    out = run_sample(
        "threadgroup float unset[64]; if (i < 48) out[i] = i < 32 ? simd_sum(in[i]) : unset[i];"
    )
    assert (out[:32] == sum(range(32))).all()
    assert np.isnan(out[32:]).all()
