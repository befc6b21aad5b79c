"""The NEON kernels, cross-compiled and run under QEMU."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.cases import DTYPES, F32, FORMATS, assert_close, make_normal, make_projection

from mlx_moe.extension import native
from moe_core import Activation, reference
from moe_core.formats import FORMATS_BY_NAME
from moe_core.reference.functions import sigmoid, silu, softmax

COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
# The values of ScalarType in moe_core/csrc/formats.h, in order.
SCALAR_TYPES = ("bfloat16", "float16", "float32", "e4m3", "e8m0")
SCALAR_TYPES += ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, (COMPILER, QEMU))), reason=f"needs {COMPILER} and {QEMU}"
)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The directory with the two test programs."""
    directory, csrc = tmp_path_factory.mktemp("neon"), Path(__file__).parents[2] / "moe_core/csrc"
    command = [COMPILER, "-static", "-std=c++20", "-O1", "-ffp-contract=off", f"-I{csrc}"]
    command += ["-Wall", "-Wextra", "-Werror", "-DMOE_KERNELS=baseline_kernels"]
    subprocess.run([*command, "-c", csrc / "cpu/simd/kernels.cpp"], cwd=directory, check=True)
    for name in ("neon_layer", "neon_rows"):
        main = Path(__file__).with_name(f"{name}.cpp")
        subprocess.run([*command, main, "kernels.o", "-o", name], cwd=directory, check=True)
    return directory


def test_every_format(programs, rng):
    program = programs / "neon_layer"
    for name, format in (FORMATS | FORMATS_BY_NAME).items():
        for dtype, token_count in zip(DTYPES, (1, 2, 7), strict=True):
            source = make_projection(rng, (37, 1152), name, scale_dtype=dtype)
            arrays = {key: a for key, a in source.arrays.items() if key != "global_scale"}
            if format.mode == "nvfp4":
                arrays["scales"] -= 40
            projection = reference.Projection(**arrays, **format.keywords)
            x = make_normal(rng, token_count, 1152, dtype=dtype)
            mode = native.FormatMode[format.mode].value
            types = [
                SCALAR_TYPES.index(a.dtype.name)
                for a in (arrays["weight"], arrays.get("scales", x), x)
            ]
            header = np.int32([mode, format.bits, format.group_size, *types, 37, 1152, token_count])
            data = b"".join(a.tobytes() for a in (header, *projection.arrays.values(), x))
            output = subprocess.check_output([QEMU, program], input=data)
            projected = reference.linear(x, projection)
            expected = reference.activate(projected, projected, Activation())
            assert_close(np.frombuffer(output, dtype).reshape(token_count, 37), expected, dtype)


def test_row_kernels(programs, rng):
    program, rows = programs / "neon_rows", make_normal(rng, 7, 37, dtype=F32)
    output = np.frombuffer(subprocess.check_output([QEMU, program], input=rows.tobytes()), F32)
    a, b, c, d, e = rows[:5].astype(float)
    step = (x[None, None, None] for x in (a, b, c[:7], np.array(0.75), np.array(0.5)))
    y, state = reference.delta.state_chain(*step, rows[None, None])
    expected = [softmax(a), sigmoid(a), np.sqrt(np.logaddexp(0, a)), silu(a * c + b * d)]
    expected += [
        y.ravel() * 37**0.5 * 2 * d[:7] * silu(e[:7]),
        state.ravel(),
        a + 3 * b,
        2 * a + 4 * b,
    ]
    attended = reference.scaled_dot_product_attention(
        *[rows[None, None]] * 3, scale=1 / 32, causal=True
    )
    expected += [np.logaddexp.reduce(a, keepdims=True), attended.ravel(), attended.ravel()]
    ends = np.cumsum([len(row) for row in expected])
    for actual, row in zip(np.split(output, ends[:-1]), expected, strict=True):
        assert_close(actual, row, F32)
