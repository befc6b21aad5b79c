"""Mode fp8 takes codes and scales as checkpoints store them."""

import ml_dtypes
import numpy as np
import pytest
from support.backends import CUDA, MLX_KERNELS, TORCH_CPU, on_backends
from support.cases import BF16, F32, assert_close, make_normal
from support.quantized_checkpoints import Fp8

from moe_core import reference


@on_backends(MLX_KERNELS[:1], TORCH_CPU, CUDA)
@pytest.mark.parametrize("block_shape", [(128, 128), (1, -1), (-1, -1)], ids=str)
@pytest.mark.parametrize("scale_dtype", [F32, BF16], ids=str)
def test_scales_per_block_row_or_matrix(backend, rng, block_shape, scale_dtype):
    layers = [Fp8(block_shape, "scales", scale_dtype).make_layer(rng, 144, 320) for _ in range(2)]
    codes, scales = (np.stack([t[name] for t, _ in layers]) for name in ("weight", "scales"))
    expected = np.stack([weights for _, weights in layers])

    def create_projection(index):
        arrays = backend.array(codes[index].view(np.uint8)), backend.array(scales[index, ...])
        return backend.package.Projection(*arrays, mode="fp8", group_size=64)

    actual = backend.numpy(backend.package.dequantize(create_projection(slice(None))))
    np.testing.assert_array_equal(actual, expected.astype(F32))
    for token_count in (1, 40):
        x = make_normal(rng, token_count, 320)
        y = backend.numpy(backend.package.linear(backend.array(x), create_projection(1)))
        assert_close(y, x.astype(np.float64) @ expected[1].T, BF16)


@pytest.mark.parametrize(
    ("columns", "scales_shape", "cause"),
    [
        (256, (3, 2), r"scales has shape \(3, 2\), .* per block of 128 x 128"),
        (256, (1, 2, 2), r"scales has shape \(1, 2, 2\)"),
        (192, (2, 2), "rows of 192 weights do not divide into fp8 groups of 128"),
    ],
)
def test_other_scale_shapes_are_rejected(columns, scales_shape, cause):
    codes = np.zeros((256, columns), ml_dtypes.float8_e4m3fn)
    with pytest.raises(ValueError, match=cause):
        reference.Projection(codes, np.ones(scales_shape, F32), mode="fp8")
