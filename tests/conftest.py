import numpy as np
import pytest
from huggingface_hub.constants import HF_HUB_OFFLINE
from support.backends import ALL_BACKENDS, HAS_GPU
from support.optional_mlx import HAS_MLX, MLX_PACKAGES, metal_emulator, mx

pytest.register_assert_rewrite("support.cases")


class _ModuleWithoutMlx(pytest.Module):
    """Skips a test module that imports MLX."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if str(getattr(error.__cause__, "name", "")).partition(".")[0] in MLX_PACKAGES:
                pytest.skip("needs MLX", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return None if HAS_MLX else _ModuleWithoutMlx.from_parent(parent, path=module_path)


def pytest_generate_tests(metafunc):
    markers = metafunc.definition.iter_markers("parametrize")
    is_parametrized = any(marker.args[0] == "backend" for marker in markers)
    if "backend" in metafunc.fixturenames and not is_parametrized:
        metafunc.parametrize("backend", ALL_BACKENDS, indirect=True)


REQUIREMENTS = {
    "gpu": (HAS_GPU, "an NVIDIA GPU"),
    "mlx": (HAS_MLX, "MLX"),
    "model": (not HF_HUB_OFFLINE, "the Hugging Face Hub"),
    "metal": (HAS_MLX and mx.metal.is_available(), "an Apple GPU"),
    "emulator": (
        HAS_MLX and metal_emulator.IS_SUPPORTED,
        "Linux on x86-64 and ziglang, for the Metal emulator",
    ),
}


def pytest_runtest_setup(item):
    for marker, (is_met, requirement) in REQUIREMENTS.items():
        if item.get_closest_marker(marker) and not is_met:
            pytest.skip(f"needs {requirement}")


@pytest.fixture
def backend(request):
    with request.param.activate():
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
