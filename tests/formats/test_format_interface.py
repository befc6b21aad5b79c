"""What every format class provides, and that a new one needs nothing else in `moe_core`."""

import numpy as np
import pytest

from moe_core import QUANTIZED_FORMATS, formats, reference
from moe_core.formats.base import ScaleArray, unpack_groups
from moe_core.formats.dense import Dense


@pytest.mark.parametrize("format", QUANTIZED_FORMATS, ids=str)
def test_the_byte_size_matches_the_arrays(rng, format):
    arrays = format.generate_arrays(rng, (3, 8, 256))
    arrays.pop("global_scale", None)  # Its size does not depend on the weight count.
    byte_count = sum(array.nbytes for array in arrays.values())
    assert format.compute_bytes_per_weight(2) * 3 * 8 * 256 == byte_count


@pytest.mark.parametrize("format", QUANTIZED_FORMATS, ids=str)
def test_required_arrays_omit_optional_scales_and_keep_the_magnitude(rng, format):
    arrays = format.generate_required_arrays(rng, (8, 256), np.float32)
    required = {name for name, spec in format.scale_arrays.items() if spec.is_required}
    assert arrays.keys() == {"weight", *required}
    assert 0.7 < format.decode(arrays).std() * 256**0.5 < 1.5


class TwoLevel(formats.Format):
    """An integer scale per 32 weights, times a float scale per 256, as in GGUF's K-quants."""

    mode = "two-level"
    scale_arrays = {  # noqa: RUF012
        "scales": ScaleArray(("uint8",), (1, 32)),
        "global_scale": ScaleArray(("float16",), (1, 256)),
    }
    generate_arrays = Dense.generate_arrays

    def decode(self, arrays):
        scales = arrays["scales"] * arrays["global_scale"].astype(np.float64).repeat(8, -1)
        return (unpack_groups(self, arrays["weight"]) * scales[..., None]).reshape(len(scales), -1)


def test_a_format_with_two_levels_of_scales(monkeypatch):
    format = TwoLevel("uint", 4, 32)
    monkeypatch.setattr(formats, "QUANTIZED_FORMATS", (format,))
    arrays = np.full((2, 64), 0x33333333, np.uint32), np.full((2, 16), 5, np.uint8)
    block_scales = np.array([[1, 2], [3, 4]], np.float16)

    projection = reference.Projection(*arrays, global_scale=block_scales, mode="two-level")
    np.testing.assert_array_equal(
        reference.dequantize(projection), 15 * block_scales.repeat(256, 1)
    )
    assert format.compute_bytes_per_weight(4) * 2 * 512 == projection.nbytes
    with pytest.raises(ValueError, match=r"global_scale .* must have shape \(2, 2\)"):
        reference.Projection(*arrays, global_scale=block_scales[0], mode="two-level")
    with pytest.raises(ValueError, match="needs global_scale"):
        reference.Projection(*arrays, mode="two-level")
