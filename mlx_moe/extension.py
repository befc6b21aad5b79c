"""Imports the compiled extension, or raises an `ImportError` with the cause and the fix."""

try:
    import mlx.core as mx
except ImportError as error:
    raise ImportError(
        "mlx_moe needs MLX. From the project's directory, run: pip install '.[mlx]'", name="mlx"
    ) from error

try:
    from mlx_moe._build import MLX_VERSION, NANOBIND_VERSION
except ImportError as error:
    raise ImportError(
        f"The copy of mlx_moe at {__file__} has not been built. "
        "From the project's directory, run: pip install -e '.[mlx]'"
    ) from error

_INSTALLED = mx.__version__  # type: ignore[attr-defined]
if _INSTALLED != MLX_VERSION:
    raise ImportError(
        f"mlx_moe was built for MLX {MLX_VERSION} but MLX {_INSTALLED} is installed, and MLX "
        f"has no stable ABI. Run: pip install mlx=={MLX_VERSION} "
        f"(on Linux, 'mlx[cpu]=={MLX_VERSION}')"
    )

import mlx_moe._ext as native  # noqa: E402  A mismatched MLX would fail here with a linker error.

try:
    native.is_traced(mx.array(0))
except TypeError as error:
    raise ImportError(
        f"mlx_moe was built with nanobind {NANOBIND_VERSION}, which cannot exchange arrays with "
        f"MLX {MLX_VERSION}. Reinstall it with pip's build isolation, which selects a matching one."
    ) from error

__all__ = ["native"]
