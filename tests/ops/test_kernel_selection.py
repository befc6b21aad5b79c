"""`mlx_moe`'s interfaces for forcing kernels, and the self-check's sample weights."""

import mlx.core as mx
import pytest
from support import metal_emulator
from support.backends import INSTRUCTION_SETS, METAL, METAL_EMULATED, on_backends
from support.cases import F16, FORMATS, check_layer, make_experts, make_inputs

from mlx_moe import devices
from mlx_moe.ops import self_check
from moe_core import reference


def test_force_instruction_set_restores_the_default_after_an_error():
    with pytest.raises(KeyError), devices.force_instruction_set(INSTRUCTION_SETS[-1]):
        assert f"({INSTRUCTION_SETS[-1]}," in devices.describe_backend(mx.cpu)
        raise KeyError
    assert f"({INSTRUCTION_SETS[0]}," in devices.describe_backend(mx.cpu)
    with pytest.raises(ValueError, match="but is 'mmx'"), devices.force_instruction_set("mmx"):
        pass


@on_backends(METAL_EMULATED)
def test_self_check_runs_once_per_result_cache(backend, rng):
    experts = make_experts(rng)
    inputs, dispatch_counts = make_inputs(rng, experts, tokens=1), []
    for cache in (first_cache := {}, first_cache, {}):
        with self_check.use_result_cache(cache), metal_emulator.observing() as record:
            backend.fused_moe(*inputs, experts)
        dispatch_counts.append(len(record.dispatches))
    assert dispatch_counts == [4, 2, 4]


@on_backends(METAL)
def test_self_check_passes_in_float16_without_optional_scales(backend, rng):
    format = FORMATS["nvfp4"]
    projections = (
        reference.Projection(**format.generate_required_arrays(rng, shape, F16), **format.keywords)
        for shape in [(2, 64, 128), (2, 64, 128), (2, 128, 64)]
    )
    experts = reference.Experts(*projections)
    assert experts.up.global_scale is None
    check_layer(backend, *make_inputs(rng, experts, dtype=F16), experts)
