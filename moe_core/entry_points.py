"""The console scripts. They are outside both packages, which may lack their dependencies."""

import pkgutil
import sys


def run_mlx_moe() -> None:
    _run_main("mlx")


def run_cuda_moe() -> None:
    _run_main("cuda")


def _run_main(extra: str) -> None:
    try:
        pkgutil.resolve_name(f"{extra}_moe.cli:main")()
    except ModuleNotFoundError as error:
        sys.exit(
            f"{extra}-moe: {error.name} is not installed. "
            f"In the project's directory, run: pip install '.[{extra}]'"
        )
    except ImportError as error:
        sys.exit(f"{extra}-moe: {error}")
