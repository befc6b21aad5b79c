"""Each package imports independently, and a broken install raises an error with the fix."""

import os
import subprocess
import sys

import pytest
from support.optional_mlx import import_mlx_module

build = import_mlx_module("mlx_moe._build")


def run_python(code, **environment):
    command = [sys.executable, "-P", "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    ("package", "unrelated"),
    [
        ("moe_core.reference", {"mlx", "torch"}),
        pytest.param("mlx_moe", {"torch", "cuda_moe", "mlx_lm", "psutil"}, marks=pytest.mark.mlx),
        ("cuda_moe", {"mlx", "mlx_moe", "transformers"}),
    ],
)
def test_package_does_not_import_unrelated_packages(package, unrelated):
    result = run_python(f"import sys, {package}; print(*sys.modules)")
    assert package in result.stdout.split()
    assert not unrelated & set(result.stdout.split())


@pytest.mark.mlx
def test_another_mlx_version_is_rejected_with_the_fix():
    message = run_python("import mlx.core as mx; mx.__version__ = '0.1.2'; import mlx_moe").stderr
    assert f"built for MLX {build.MLX_VERSION} but MLX 0.1.2 is installed" in message
    assert f"pip install mlx=={build.MLX_VERSION}" in message


@pytest.mark.mlx
def test_another_nanobind_is_rejected_at_import():
    """Without the check, the import would succeed and every array argument would fail."""
    code = "import mlx.core as mx; mx.array = lambda value: value; import mlx_moe"
    assert (
        f"built with nanobind {build.NANOBIND_VERSION}, which cannot exchange"
        in run_python(code).stderr
    )


def test_missing_mlx_names_the_extra():
    assert "'.[mlx]'" in run_python("import sys; sys.modules['mlx'] = None; import mlx_moe").stderr


def test_missing_torch_names_the_extra():
    assert (
        "'.[cuda]'" in run_python("import sys; sys.modules['torch'] = None; import cuda_moe").stderr
    )


def test_cpu_tensors_need_no_cuda_bindings_transformers_or_fcntl():
    code = (
        "import sys, torch; sys.modules['cuda.bindings'] = sys.modules['transformers'] = None;"
        "sys.modules['fcntl'] = None;"
        "import cuda_moe, cuda_moe.cli; x = torch.ones(2, 64);"
        "experts = cuda_moe.Experts.synthetic(64, 64, 64, device='cpu');"
        "print(list(cuda_moe.fused_moe(x, *cuda_moe.route(x, 2), experts).shape))"
    )
    result = run_python(code)
    assert result.stdout == "[2, 64]\n", result.stderr


@pytest.mark.mlx
def test_results_are_bitwise_identical_for_any_thread_count():
    code = (
        "import mlx.core as mx, mlx_moe; mx.set_default_device(mx.cpu); mx.random.seed(0);"
        "print(mlx_moe.devices.describe_backend());"
        "x, ids = mx.random.normal((40, 256)), mx.random.randint(0, 4, (40, 2));"
        "experts = mlx_moe.Experts.synthetic(256, 256, 4);"
        "print(mlx_moe.fused_moe(x, ids, x[:, :2], experts).tolist())"
    )
    one, seven = (run_python(code, MLX_MOE_THREADS=n).stdout.splitlines() for n in ("1", "7"))
    assert "7 threads" in seven[0]
    assert one[1] == seven[1]
    assert "MLX_MOE_THREADS must be from 1" in run_python(code, MLX_MOE_THREADS="many").stderr
