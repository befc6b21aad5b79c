"""A sparse block takes fewer dispatches than mlx-lm's, and reads no more bytes."""

import mlx.core as mx
import pytest
from count_metal_work import count_work, make_block

from moe_core.shapes import Shape

pytestmark = pytest.mark.emulator


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
def test_block_does_less_work_than_upstream(dtype):
    """mlx-lm sorts from 16 tokens here, and MLX's GEMM takes over from 32."""
    with mx.stream(mx.cpu):
        block = make_block(Shape(256, 64, 32, 4), dtype)
        for token_count in (1, 2, 15, 16, 31, 32, 256):
            actual, upstream = count_work(block, token_count)
            assert actual.dispatch_count < upstream.dispatch_count
            assert actual.byte_count <= upstream.byte_count


def test_float16_prompts_reach_the_gemm_in_float16():
    """With float32 rows, MLX would cast the scales of every expert on each call."""
    with mx.stream(mx.cpu):
        block = make_block(Shape(256, 64, 32, 4), mx.float16)
        assert count_work(block, 64)[0].gemm_input_bytes == 2 * 64 * (4 + 1) * (256 + 64)
