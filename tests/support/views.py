"""Non-contiguous views of test inputs."""

import numpy as np

LAYOUTS = ("misaligned", "padded rows", "strided", "transposed")


def make_view(backend, values, layout):
    """Returns a view of `values` in a buffer whose other bytes are 0xFF: NaN, or -1."""
    if layout == "transposed":
        strides = np.empty(values.shape, np.uint8, order="F").strides
    else:
        *outer, width = values.shape
        step = 2 if layout == "strided" else 1
        row = width * step + (3 if layout == "padded rows" else 0)
        strides = (*np.empty((*outer, row), np.uint8).strides[:-1], step)
    size = 2 + sum((n - 1) * stride for n, stride in zip(values.shape, strides, strict=True))
    buffer = np.full(size * values.itemsize, 255, np.uint8).view(values.dtype)
    byte_strides = [stride * values.itemsize for stride in strides]
    np.lib.stride_tricks.as_strided(buffer[1:], values.shape, byte_strides)[...] = values
    return backend.as_strided(backend.array(buffer), values.shape, strides, 1)
