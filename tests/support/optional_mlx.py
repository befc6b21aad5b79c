"""MLX for test modules that also cover `cuda_moe`, which must be collected without it."""

import importlib
from importlib.util import find_spec

import pytest

HAS_MLX = find_spec("mlx") is not None
MLX_PACKAGES = {"mlx", "mlx_lm", "mlx_moe"}


class _MissingModule:
    """Skips the test that calls anything in it."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments, **options):
        pytest.skip("needs MLX")


def import_mlx_module(name):
    return importlib.import_module(name) if HAS_MLX else _MissingModule()


mx = import_mlx_module("mlx.core")
mlx_moe = import_mlx_module("mlx_moe")
native = import_mlx_module("mlx_moe._ext")
metal_emulator = import_mlx_module("support.metal_emulator")
