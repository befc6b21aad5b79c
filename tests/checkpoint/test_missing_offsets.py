"""An affine layer without its offsets has the arrays of q4_0 or fp8, and must not load as one."""

import pytest
from support.cases import make_projection

from moe_core.dialects import dialect_of
from moe_core.dialects.mlx import select_declared_settings
from moe_core.formats import find_format


@pytest.mark.parametrize(("bits", "mode"), [(4, "q4_0"), (8, "fp8")])
def test_missing_offsets_are_rejected_unless_the_config_declares_the_mode(rng, bits, mode):
    arrays = make_projection(rng, (8, 64), f"affine{bits}-g32").arrays
    del arrays["biases"]
    settings = {"bits": bits, "group_size": 32}
    with pytest.raises(ValueError, match="biases is missing"):
        dialect_of({"quantization": settings}).convert(dict(arrays), input_dims=64)
    formats = [find_format("test", 32, bits, name) for name in ("affine", mode)]
    dialect = dialect_of({"quantization": select_declared_settings(formats)})
    assert dialect.convert(dict(arrays), input_dims=64).format.mode == mode
