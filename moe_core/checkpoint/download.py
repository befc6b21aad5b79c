"""Resolves a model's path or repository name to a local directory."""

import contextlib
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, snapshot_download

from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.index import File, Tensor, index_remote_file, list_weight_files
from moe_core.gguf.checkpoint import download_gguf, open_gguf

_CONFIG_PATTERNS = ("*config.json", "model.safetensors.index.json")
_HEADER_THREADS = 8
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60


def resolve_checkpoint_directory(
    path_or_repo: str | Path, revision: str | None, download: Callable[..., str | Path]
) -> Path:
    """Returns the local directory, or the one that `download(repository, revision=)` fetched.

    For a GGUF file, returns the directory that `open_gguf` creates.
    """
    path = _resolve_path(path_or_repo, revision, download)
    return open_gguf(path) if Path(path_or_repo).expanduser().is_file() else path


def find_gguf_file(path_or_repo: str | Path, revision: str | None, name: str) -> Path:
    """Returns the path of the file `name` in a directory, or downloads it from a repository."""
    if (local_path := Path(path_or_repo).expanduser()).is_file():
        raise ValueError(f"[load] gguf_file was given, but {local_path} is not a directory.")
    path = _resolve_path(path_or_repo, revision, partial(download_gguf, name=name))
    return File.from_path(path / name if path.is_dir() else path).path


def _resolve_path(
    path_or_repo: str | Path, revision: str | None, download: Callable[..., str | Path]
) -> Path:
    path, name = Path(path_or_repo).expanduser(), str(path_or_repo)
    if path.exists():
        if revision is not None:
            raise ValueError(f"[load] revision was given, but {path} is a local directory.")
        return path
    if path.suffix == ".gguf":
        raise FileNotFoundError(f"[load] The file {path} does not exist.")
    if path.is_absolute() or name.startswith(".") or len(path.parts) > 2:
        raise FileNotFoundError(f"[load] The directory {path} does not exist.")

    # poll() takes 32-bit milliseconds, so a timeout set to "never" would overflow it.
    for setting in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, setting, min(getattr(constants, setting), _MAX_TIMEOUT_SECONDS))
    try:
        return Path(download(name, revision=revision))
    except CheckpointError:
        raise
    except Exception as error:  # The HTTP client's errors share no other base class.
        # The hub wraps connection errors in one about its cache.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
        cause = cause or error
        details = " ".join(str(cause).split())
        raise OSError(
            f"[load] {name!r} is not a directory, and its download failed: "
            f"{type(cause).__name__}: {details}"
        ) from error


def download_headers(
    path_or_repo: str | Path, revision: str | None, trust_remote_code: bool
) -> tuple[Path, dict[str, Tensor]] | None:
    """Returns the directory of a repository's config files, and an index of its remote tensors.

    Returns None for a local or fully cached model, or if the hub does not serve the headers.
    """
    if Path(path_or_repo).expanduser().exists():
        return None
    patterns = [*_CONFIG_PATTERNS, *["*.py"] * trust_remote_code]
    download = partial(snapshot_download, allow_patterns=patterns)
    directory = resolve_checkpoint_directory(path_or_repo, revision, download)
    paths = [directory / "model.safetensors"]
    with contextlib.suppress(CheckpointError):
        paths = list_weight_files(directory)
    if all(map(Path.exists, paths)):
        return None
    # The directory's name is the commit. The default timeout was bound before it was limited.
    read_header = partial(
        HfApi().parse_safetensors_file_metadata,
        str(path_or_repo),
        revision=directory.name,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    )
    try:
        with ThreadPoolExecutor(_HEADER_THREADS) as pool:
            names = [path.relative_to(directory).as_posix() for path in paths]
            headers = list(pool.map(read_header, names))
    except Exception as error:  # The HTTP client's errors share no other base class.
        message = f"[load] {path_or_repo} is validated only after its download: {error}"
        warnings.warn(message, stacklevel=1)
        return None
    tensors: dict[str, Tensor] = {}
    for path, header in zip(paths, headers, strict=True):
        entries = {tensor: vars(entry) for tensor, entry in header.tensors.items()}
        tensors |= index_remote_file(path, header.metadata or {}, entries)
    return directory, tensors
