"""Builds the emulator and kernels, cached by a hash of their sources."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import mlx.core as mx
import ziglang

EMULATOR_DIRECTORY = Path(__file__).parent
ROOT = EMULATOR_DIRECTORY.parents[2]
MLX = Path(mx.__file__).parent

# Zig's wheel provides the only clang that pip can install.
CLANG = [
    Path(ziglang.__file__).with_name("zig"),
    "clang",
    "-xc++",
    "-nostdinc",
    f"-I{EMULATOR_DIRECTORY}/include",
]
SANITIZER_FLAGS = [
    "-fsanitize=alignment,array-bounds,shift-exponent,signed-integer-overflow,integer-divide-by-zero",
    "-fsanitize-minimal-runtime",
    "-fsanitize-coverage=func,trace-loads,trace-stores",
    # Wider accesses than 16 bytes would not be traced.
    "-fno-vectorize",
    "-fno-slp-vectorize",
]


def run_command(command, text=None):
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return result.stdout


def _build_cached(texts, build):
    common_sources = [
        path.read_text() for path in (*sorted(EMULATOR_DIRECTORY.glob("include/*")), Path(__file__))
    ]
    path = (
        ROOT
        / "build/emulator"
        / f"{hashlib.sha256(repr((common_sources, texts)).encode()).hexdigest()}.so"
    )
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            build(staged := Path(directory, "staged.so"))
            staged.replace(path)
    return path


def _link(output, *arguments):
    run_command([os.environ.get("CXX", "c++"), "-shared", "-o", output, *arguments])


def build_emulator():
    sources = [EMULATOR_DIRECTORY / "runtime.cpp", EMULATOR_DIRECTORY / "driver.cpp"]
    headers = [EMULATOR_DIRECTORY / "runtime.h", ROOT / "mlx_moe/csrc/metal/driver.h"]
    flags = [
        "-std=c++20",
        "-O2",
        "-fPIC",
        "-fno-semantic-interposition",
        "-DNDEBUG",
        "-Wall",
        "-Wextra",
        "-Werror",
    ]
    flags += [f"-I{ROOT}/mlx_moe/csrc", f"-isystem{MLX}/include", f"{MLX}/lib/libmlx.so"]
    texts = [flags, mx.__version__, *(path.read_text() for path in sources + headers)]
    return _build_cached(texts, lambda output: _link(output, *sources, *flags))


def build_kernel(cpp):
    def build(output):
        flags = ["-std=c++17", "-O1", "-fPIC", "-mf16c", "-mfma", "-w", *SANITIZER_FLAGS]
        run_command([*CLANG, *flags, "-c", "-", "-o", code := output.with_suffix(".o")], cpp)
        # Constants lie between the code and `_end`, which is exported only if it is referenced.
        _link(output, code, "-nostdlib", "-lm", "-Wl,-Bsymbolic", "-Wl,--undefined=_end")

    return _build_cached(cpp, build)
