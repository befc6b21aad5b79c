"""Compiles kernels with NVRTC, and caches the cubins on disk."""

import contextlib
import hashlib
import os
import tempfile
import threading
import warnings
from functools import cache
from pathlib import Path

from cuda.bindings import nvrtc

HEADER_DIRECTORY = Path(__file__).parents[2] / "kernels"
_OPTIONS = {"std": "c++17", "device_as_default_execution_space": True}
_DIGEST_BYTES = hashlib.sha256().digest_size
_import_lock = threading.Lock()


def get_cache_directory() -> Path:
    if directory := os.environ.get("CUDA_MOE_CACHE"):
        return Path(directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cuda_moe"


def get_cubin(source: str, architecture: int) -> bytes:
    """Returns the machine code of `source` for sm_`architecture`, compiling it on a cache miss."""
    target = f"sm_{architecture}{'a' if architecture == 90 else ''}"  # Only sm_90a has wgmma.
    key = repr((source, _hash_headers(HEADER_DIRECTORY), target, _OPTIONS, nvrtc.nvrtcVersion()))
    path = get_cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"
    # An entry starts with its checksum, because the driver does not validate cubins.
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == hashlib.sha256(entry[_DIGEST_BYTES:]).digest():
            return entry[_DIGEST_BYTES:]
    cubin = compile_source(source, target)
    _write_atomically(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def compile_source(source: str, target: str) -> bytes:
    # cuda.core is slow to import, so cache hits skip it. Its first import is not thread-safe.
    with _import_lock:
        from cuda.core import Program, ProgramOptions

    options = ProgramOptions(arch=target, include_path=str(HEADER_DIRECTORY), **_OPTIONS)
    try:
        return bytes(Program(source, "c++", options).compile("cubin").code)
    except Exception as error:  # Its own error class is not a RuntimeError.
        raise RuntimeError(f"NVRTC failed for {target}: {error}\n{source}") from error


@cache
def _hash_headers(directory: Path) -> str:
    paths = sorted(directory.rglob("*.cuh"))
    headers = [(path.relative_to(directory).as_posix(), path.read_bytes()) for path in paths]
    return hashlib.sha256(repr(headers).encode()).hexdigest()


def _write_atomically(path: Path, entry: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            temporary_path = Path(directory, path.name)
            temporary_path.write_bytes(entry)
            temporary_path.replace(path)
    except OSError as error:
        warnings.warn(
            f"cuda_moe cannot cache kernels in {path.parent} ({error.strerror}), so each process "
            "will compile them again. Set CUDA_MOE_CACHE to a writable directory.",
            stacklevel=1,
        )
